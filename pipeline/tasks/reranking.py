"""`task: reranking`: a cross-encoder, which scores a query and a passage together."""

from __future__ import annotations

from typing import Any

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.data.feeds import Dataset
from pipeline.data.interface import Interface
from pipeline.errors import BadSetting
from pipeline.tasks import embedding, own_call, pretrained, text
from pipeline.tasks.pretrained import model as model
from pipeline.tasks.processors import Pretrained

_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh"}


def _cross_encoder(settings: SourceSettings) -> Any:
    if not (kind := pretrained.saved_class(Pretrained.of(settings))).endswith("ForSequenceClassification"):
        problem = f"this is for cross-encoders with a head that scores a pair, and the model is a {kind}."
        raise BadSetting(("task",), f"{problem} Choose another task, or remove it.")
    return embedding.loaded(settings, "CrossEncoder")


def dataset(source: SourceSettings, settings: DataSettings) -> Dataset:
    encoder, found = _cross_encoder(source), Pretrained.of(source)
    if (name := type(encoder.activation_fn).__name__) not in _ACTIVATIONS:
        problem = f"the model's scores go through {name}, and we know {', '.join(_ACTIVATIONS)}."
        raise BadSetting(("task",), f"{problem} Use `task: classification`, and apply that to its `logits`.")
    found.tokenizer = encoder.tokenizer
    facts = {"activation": _ACTIVATIONS[name], **embedding.prompting(encoder, text.PLACEHOLDERS)}
    return pretrained.dataset(source, settings, found, encoder.max_seq_length, facts)


def library_call(settings: SourceSettings, interface: Interface, on_gpu: bool) -> own_call.LibraryCall:
    encoder = own_call.placed(_cross_encoder(settings), on_gpu)
    encoder.max_seq_length = interface.task["max_length"]
    options = {"batch_size": own_call.BATCH if on_gpu else 1, "show_progress_bar": False}
    return own_call.LibraryCall("`CrossEncoder.predict`", lambda pairs: list(encoder.predict(list(pairs), **options)))
