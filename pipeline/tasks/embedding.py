"""`task: embedding`. The source model is sentence-transformers' own, with its pooling and normalisation."""

from __future__ import annotations

from typing import Any

import torch

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.console import warn
from pipeline.data.feeds import Dataset
from pipeline.errors import TRUST_CODE, require
from pipeline.tasks import pretrained
from pipeline.tasks.processors import Pretrained


class Embedding(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, **tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"embedding": self.encoder(tokens)["sentence_embedding"]}


def _encoder(settings: SourceSettings) -> Any:
    found, named = Pretrained.of(settings), pretrained.arguments(settings)
    library = found.library and require("sentence_transformers", extra="embedding")
    with found.loading(advice=f"If it has code of its own, that is not run. {TRUST_CODE}"):
        options = {"device": "cpu", "model_kwargs": named, "trust_remote_code": settings.trust_code}
        return library.SentenceTransformer(found.location, revision=found.revision, **options)


def model(settings: SourceSettings) -> pretrained.Model:
    if prompt := (encoder := _encoder(settings)).prompts.get(encoder.default_prompt_name):
        warn(f"sentence-transformers puts {prompt!r} before each text of this model. The engine does not: add it.")
    return Embedding(encoder), pretrained.text_inputs(Pretrained.of(settings))


def dataset(source: SourceSettings, settings: DataSettings) -> Dataset:
    encoder = _encoder(source)
    return pretrained.dataset(source, settings, encoder.max_seq_length, getattr(encoder[0], "do_lower_case", False))
