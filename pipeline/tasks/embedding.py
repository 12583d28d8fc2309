"""`task: embedding`: sentence-transformers' own model with its pooling, or the pooled output of one for images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.data import images
from pipeline.data.feeds import Dataset
from pipeline.data.interface import Interface
from pipeline.data.texts import Text
from pipeline.errors import TRUST_CODE, BadSetting, require
from pipeline.tasks import own_call, pretrained, text
from pipeline.tasks.processors import Pretrained

_NOT_DENSE = {  # by a word in the model's files
    "SparseEncoder": "a sparse encoder, such as SPLADE",
    "Splade": "a sparse encoder, such as SPLADE",
    "ColBERT": "a ColBERT, with a vector for each token",
    "pylate": "a ColBERT, with a vector for each token",
    "MultiVector": "a ColBERT, with a vector for each token",
    "CrossEncoder": "a reranker, which scores pairs of texts",
    "LogitScore": "a reranker, which scores pairs of texts",
}


class Embedding(torch.nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder
        features = encoder.preprocess(["a"], prompt=_prompt(encoder))
        self._others = {name: value for name, value in features.items() if isinstance(value, str | int)}
        for layer in (layer for layer in encoder if not getattr(layer, "include_prompt", True)):
            layer._exclude_prompt_from_mask = _without_prompt

    def forward(self, **tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.encoder({**tokens, **self._others})
        vectors, size = features["sentence_embedding"], self.encoder.truncate_dim
        return {"embedding": vectors[:, :size] if size else vectors}


class Pooled(torch.nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.backbone(pixel_values)
        return {"embedding": outputs.pooler_output.flatten(1), **outputs}


def _without_prompt(mask: torch.Tensor, prompt_length: int) -> torch.Tensor:
    """The library's own way branches on the padding, which no export can follow."""
    return mask * (mask.cumsum(1) > prompt_length)


def _prompt(encoder: Any) -> str | None:
    return encoder.prompts.get(encoder.default_prompt_name) or None


def _refuse_other_kinds(found: Pretrained) -> None:
    """sentence-transformers would load these too, and pool them into vectors that mean nothing."""
    kind = found.json("config_sentence_transformers.json").get("model_type")
    layers = [layer.get("type") for layer in found.json("modules.json")]
    said = str([kind, layers, found.json("config.json").get("architectures")])
    for word in (word for word in _NOT_DENSE if word in said):
        problem = f"{found.location} is {_NOT_DENSE[word]}, and has no dense embedding."
        raise BadSetting(("task",), f"{problem} Give `source` a function that builds it, with the outputs you need.")


def loaded(settings: SourceSettings, kind: str) -> Any:
    """Load the model as one of sentence-transformers' classes."""
    found, named = Pretrained.of(settings), pretrained.arguments(settings)
    library = found.library and require("sentence_transformers", extra="embedding")
    with found.loading(advice=f"If it has code of its own, that is not run. {TRUST_CODE}"):
        options = {"device": "cpu", "model_kwargs": named, "trust_remote_code": settings.trust_code}
        return getattr(library, kind)(found.location, revision=found.revision, **options)


def _encoder(settings: SourceSettings) -> Any:
    _refuse_other_kinds(Pretrained.of(settings))
    return loaded(settings, "SentenceTransformer")


def model(settings: SourceSettings) -> pretrained.Model:
    if pretrained.pools_images(Pretrained.of(settings)):
        return Pooled(pretrained.weights(settings)), None
    encoder = _encoder(settings)
    return Embedding(encoder), pretrained.text_inputs(encoder.tokenizer)


def prompting(encoder: Any, placeholder: Text) -> dict[str, Any]:
    """Return the default prompt or the chat that sentence-transformers puts around a text or a pair."""
    first, prompt = encoder[0], _prompt(encoder)
    if "message" not in getattr(first, "modality_config", ()):
        return {"prompt": prompt} if prompt else {}
    talks = first.input_formatter.batch_to_message("text", {"text": [placeholder]})[1]["message"]
    (messages,) = first.input_formatter.prepend_prompt_to_messages(talks, prompt) if prompt else talks
    options = dict(first.processing_kwargs.get("chat_template", {}))
    keeps_ending = options.pop("restore_suffix", True)
    return {"chat": {"messages": messages, "options": options, "keeps_ending": keeps_ending}}


def dataset(source: SourceSettings, settings: DataSettings) -> Dataset:
    if pretrained.pools_images(Pretrained.of(source)):
        return pretrained.dataset(source, settings)
    encoder, found = _encoder(source), Pretrained.of(source)
    found.tokenizer = encoder.tokenizer
    facts = {"lower_case": getattr(encoder[0], "do_lower_case", False), **prompting(encoder, text.PLACEHOLDERS[0])}
    return pretrained.dataset(source, settings, found, encoder.max_seq_length, facts)


def _pooling_pipeline(settings: SourceSettings, on_gpu: bool) -> own_call.LibraryCall:
    pipeline = pretrained.pipeline_of(settings, kind := "image-feature-extraction", "image_processor", on_gpu)

    def call(files: Sequence[Path]) -> list[Any]:
        found = pipeline(
            [images.opened(f, "RGB") for f in files], pool=True, batch_size=own_call.BATCH if on_gpu else 1
        )
        return [np.ravel(own).astype(np.float32) for own in found]

    return own_call.LibraryCall(f"the {kind} pipeline of Transformers", call)


def library_call(settings: SourceSettings, interface: Interface, on_gpu: bool) -> own_call.LibraryCall:
    if pretrained.pools_images(Pretrained.of(settings)):
        return _pooling_pipeline(settings, on_gpu)
    encoder = own_call.placed(_encoder(settings), on_gpu)
    encoder.max_seq_length = interface.task.get("max_length", encoder.max_seq_length)

    def call(samples: Sequence[Any]) -> list[Any]:
        given = [images.opened(sample, "RGB") if isinstance(sample, Path) else sample for sample in samples]
        # On the CPU one by one, as a long text would make the others slow.
        return list(encoder.encode(given, batch_size=own_call.BATCH if on_gpu else 1, show_progress_bar=False))

    return own_call.LibraryCall("sentence-transformers' `encode`", call)
