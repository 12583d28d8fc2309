"""`task: token-classification`: the entities in a text."""

from __future__ import annotations

from pipeline.config.model import SourceSettings
from pipeline.data.interface import Interface
from pipeline.tasks import own_call, pretrained
from pipeline.tasks.pretrained import dataset as dataset
from pipeline.tasks.pretrained import model as model


def library_call(settings: SourceSettings, interface: Interface, on_gpu: bool) -> own_call.LibraryCall:
    pipeline = pretrained.pipeline_of(settings, "token-classification", "tokenizer", on_gpu)
    options = {"aggregation_strategy": "simple", "batch_size": own_call.BATCH if on_gpu else 1}
    name = "the token-classification pipeline of Transformers"
    return own_call.LibraryCall(name, lambda texts: list(pipeline(list(texts), **options)))
