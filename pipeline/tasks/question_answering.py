"""`task: question-answering`: the span of a context that answers a question."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pipeline.config.model import SourceSettings
from pipeline.data.interface import Interface
from pipeline.tasks import own_call, pretrained, spans
from pipeline.tasks.pretrained import dataset as dataset
from pipeline.tasks.pretrained import model as model
from pipeline.tasks.processors import Pretrained


def library_call(settings: SourceSettings, interface: Interface, on_gpu: bool) -> own_call.LibraryCall:
    """Transformers has no pipeline for this. So this is its tokenizer and its model, on contexts that fit."""
    tokenizer, module = Pretrained.of(settings).tokenizer, own_call.placed(pretrained.weights(settings), on_gpu)

    def of_batch(pairs: Sequence[tuple[str, str]]) -> list[Any]:
        given = tokenizer(list(pairs), padding=True, truncation=True, return_tensors="pt").to(module.device)
        with torch.no_grad():
            found = module(**given)
        both = torch.stack([found.start_logits, found.end_logits], dim=-1).float().cpu().numpy()
        return [
            spans.best_span(context, [spans.Window(own, logits[: len(own)])])
            for (_, context), own, logits in zip(pairs, given.encodings, both, strict=True)
        ]

    def call(pairs: Sequence[Any]) -> list[Any]:
        return [each for some in own_call.in_batches(pairs, own_call.BATCH if on_gpu else 1) for each in of_batch(some)]

    return own_call.LibraryCall("the model of Transformers", call)
