"""The benchmark's models. Their weights are seeded and random, which speed does not depend on."""

from typing import Any

import numpy as np
import torch
import transformers


def _with_biases(model: Any) -> Any:
    """A new model's biases are zeros, which would be simplified away. A trained one's are not."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.bias, std=0.02)
    return model


def resnet50() -> Any:
    torch.manual_seed(0)
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))


def bert() -> Any:
    torch.manual_seed(0)
    return _with_biases(transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False))


def vit() -> Any:
    torch.manual_seed(0)
    return _with_biases(transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)))


def images(rows: int = 2, seed: int = 0) -> dict[str, Any]:
    return {"pixel_values": np.random.default_rng(seed).standard_normal((rows, 3, 224, 224), np.float32)}


def tokens(rows: int = 2, seed: int = 0, length: int = 128) -> dict[str, Any]:
    ids = np.random.default_rng(seed).integers(1000, 30000, (rows, length))
    return {"input_ids": ids, "attention_mask": (np.arange(length) < length - np.arange(rows)[:, None] % 2 * 9) * 1}
