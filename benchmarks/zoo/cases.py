"""Each architecture as its library builds it, with samples of the sizes that it is used at."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision
from torch import nn

from benchmarks.zoo import modules
from pipeline.runtime.manifest import Array, Arrays

Feeds = Callable[[], list[Arrays]]
_random = np.random.default_rng(0)
_BOXES = {"validate": {"compare": "pipeline.checks.boxes:match"}}


@dataclass(frozen=True)
class Case:
    library: str
    make: Callable[[], nn.Module]
    feeds: Feeds
    settings: dict[str, Any] = field(default_factory=dict)

    def model(self) -> nn.Module:
        """Batch norms get statistics from a few passes, as a trained model's have: the defaults let signals die out."""
        _seed(1)
        model = self.make().eval()
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and not layer.weight.any():
                layer.reset_parameters()  # a head that starts at zero would prove nothing
        norms = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        for norm in norms:
            norm.train().momentum = 0.6
        with torch.no_grad(), contextlib.suppress(ValueError):  # a norm that sees one value for each channel
            for _ in range(3 if norms else 0):
                feed = {name: np.concatenate([a, a]) if len(a) == 1 else a for name, a in self.feeds()[0].items()}
                model(**{name: torch.from_numpy(array) for name, array in feed.items()})
        return model.eval()

    def samples(self) -> list[Arrays]:
        _seed(0)
        return self.feeds()


def _seed(seed: int) -> None:
    torch.manual_seed(0)
    _random.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def _noise(*shape: int) -> Array:
    return _random.standard_normal(shape).astype("float32")


def _of(name: str, *shapes: tuple[int, ...]) -> Feeds:
    return lambda: [{name: _noise(*shape)} for shape in shapes]


def _ids(*shape: int) -> Array:
    return _random.integers(5, 900, shape)


def _tokens(length: int) -> Arrays:
    mask = np.arange(length) < length - np.arange(4)[:, None] % 2 * 3
    return {"input_ids": _ids(4, length), "attention_mask": mask.astype("int64")}


def _texts() -> list[Arrays]:
    return [_tokens(length) for length in (16, 24, 48)]


def _text_pairs() -> list[Arrays]:
    return [_tokens(n) | {"decoder_input_ids": _ids(4, m)} for n, m in ((16, 5), (32, 9), (24, 12))]


def _torchvision(name: str, feeds: Feeds, settings: dict[str, Any] | None = None, **args: Any) -> dict[str, Case]:
    make = partial(torchvision.models.get_model, name, weights=None, **args)
    return {name: Case("torchvision", make, feeds, settings or {})}


def _timm(name: str, size: int = 224) -> Case:
    return Case("timm", lambda: importlib.import_module("timm").create_model(name), _of("x", (4, 3, size, size)))


def _transformers(kind: str, feeds: Feeds, settings: dict[str, Any] | None = None, **args: Any) -> Case:
    def make() -> Any:
        model = getattr(importlib.import_module("transformers"), kind)
        return model(model.config_class(**args))

    return Case("transformers", make, feeds, settings or {})


def _own(make: Callable[[], nn.Module], feeds: Feeds) -> Case:
    return Case("torch", make, feeds)


def _photo() -> list[Arrays]:
    return [{"images": _random.random((1, 3, 320, 320), np.float32)}]


_TOWER: dict[str, Any] = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 256,
}
_TEXT: dict[str, Any] = {"vocab_size": 1000, **_TOWER}
_DECODER: dict[str, Any] = {"num_key_value_heads": 2, **_TEXT}
_SEQ2SEQ: dict[str, Any] = {"vocab_size": 1000, "d_model": 128} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 256}.items()
}
_CLASSIFIERS = "mobilenet_v3_large efficientnet_b0 convnext_tiny swin_t maxvit_t shufflenet_v2_x1_0 densenet121"
_TIMM = "eva02_tiny_patch14_224 levit_128s edgenext_xx_small nf_resnet26 efficientvit_b0 hiera_tiny_224"
_SEQUENCES = _of("x", (4, 10, 32), (4, 20, 32), (4, 35, 32))

CASES: dict[str, Case] = {
    **{name: _torchvision(name, _of("x", (4, 3, 224, 224)))[name] for name in _CLASSIFIERS.split()},
    **_torchvision("deeplabv3_mobilenet_v3_large", _of("x", (2, 3, 128, 160), (2, 3, 192, 256)), weights_backbone=None),
    **_torchvision("r3d_18", _of("x", (2, 3, 8, 64, 64))),
    **_torchvision("raft_small", lambda: [{"image1": _noise(1, 3, 128, 128), "image2": _noise(1, 3, 128, 128)}]),
    **_torchvision("fasterrcnn_mobilenet_v3_large_320_fpn", _photo, _BOXES, weights_backbone=None),
    **_torchvision("ssdlite320_mobilenet_v3_large", _photo, _BOXES, weights_backbone=None),
    **{name: _timm(name) for name in _TIMM.split()},
    "xcit_nano_12_p16_224": _timm("xcit_nano_12_p16_224"),
    "mobilevit_xxs": _timm("mobilevit_xxs", 256),
    "roberta": _transformers("RobertaForSequenceClassification", _texts, **_TEXT),
    "deberta_v2": _transformers(
        "DebertaV2Model", _texts, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=32, **_TEXT
    ),
    "modernbert": _transformers("ModernBertModel", _texts, pad_token_id=0, **_TEXT),
    "gpt2": _transformers("GPT2LMHeadModel", _texts, vocab_size=1000, n_embd=128, n_layer=2, n_head=4),
    "llama": _transformers("LlamaForCausalLM", _texts, **_DECODER),
    "qwen3": _transformers("Qwen3Model", _texts, head_dim=32, **_DECODER),
    "mixtral": _transformers("MixtralForCausalLM", _texts, num_local_experts=4, **_DECODER),
    "t5": _transformers(
        "T5ForConditionalGeneration",
        _text_pairs,
        vocab_size=1000,
        d_model=128,
        num_layers=2,
        num_heads=4,
        d_ff=256,
        d_kv=32,
    ),
    "bart": _transformers("BartForConditionalGeneration", _text_pairs, **_SEQ2SEQ),
    "whisper": _transformers(
        "WhisperForConditionalGeneration",
        lambda: [{"input_features": _noise(2, 80, 3000), "decoder_input_ids": _ids(2, m)} for m in (4, 9)],
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        **_SEQ2SEQ,
    ),
    "wav2vec2": _transformers("Wav2Vec2ForCTC", _of("input_values", (2, 8000), (2, 16000), (2, 24000)), **_TOWER),
    "clip": _transformers(
        "CLIPModel",
        lambda: [_tokens(16) | {"pixel_values": _noise(4, 3, 224, 224)}],
        text_config=_TOWER,
        vision_config=_TOWER,
    ),
    "siglip_vision": _transformers("SiglipVisionModel", _of("pixel_values", (2, 3, 224, 224)), **_TOWER),
    "segformer": _transformers(
        "SegformerForSemanticSegmentation", _of("pixel_values", (2, 3, 128, 160), (2, 3, 256, 192))
    ),
    "depth_anything": _transformers("DepthAnythingForDepthEstimation", _of("pixel_values", (2, 3, 224, 224))),
    "rt_detr": _transformers(
        "RTDetrForObjectDetection",
        _of("pixel_values", (2, 3, 320, 320)),
        _BOXES | {"outputs": ["logits", "pred_boxes"]},
        decoder_layers=2,
    ),
    "videomae": _transformers("VideoMAEForVideoClassification", _of("pixel_values", (2, 16, 3, 224, 224)), **_TOWER),
    "swinv2": _transformers(
        "Swinv2ForImageClassification",
        _of("pixel_values", (2, 3, 256, 256)),
        image_size=256,
        window_size=8,
        depths=[2, 2, 2, 2],
    ),
    "bilstm": _own(partial(modules.Recurrent, nn.LSTM, 2), _SEQUENCES),
    "bigru": _own(partial(modules.Recurrent, nn.GRU, 1), _SEQUENCES),
    "encoder": _own(
        modules.Encoder,
        lambda: [{"x": _noise(4, n, 64), "pad": np.arange(n) >= n - np.arange(4)[:, None]} for n in (12, 20, 32)],
    ),
    "logmel": _own(modules.LogMel, _of("wave", (2, 8000), (2, 16000))),
    "recommender": _own(
        modules.Recommender, lambda: [{"dense": _noise(8, 13), "ids": _random.integers(0, 1000, (8, 5))}]
    ),
    "unet3d": _own(modules.UNet3D, _of("x", (1, 1, 16, 32, 32), (1, 1, 32, 32, 32))),
    "graphnet": _own(
        modules.GraphNet,
        lambda: [
            {"x": _noise(n, 16), "edges": _random.integers(0, 10, (2, e))} for n, e in ((10, 30), (25, 90), (40, 100))
        ],
    ),
    "upscaler": _own(modules.Upscaler, _of("x", (1, 3, 48, 64), (1, 3, 96, 72))),
    "deformable": _own(modules.Deformable, _of("x", (2, 8, 32, 32))),
    "pyramid": _own(modules.Pyramid, _of("x", (2, 16, 30, 44))),
}
