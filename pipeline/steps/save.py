"""Learn a model's inputs and outputs, and save a snapshot that all later steps start from."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pipeline.config.model import SourceSettings
from pipeline.console import say
from pipeline.data import batches, store
from pipeline.data.feeds import Dataset
from pipeline.data.infer_signature import infer_signature
from pipeline.data.interface import Interface
from pipeline.sources.base import Source
from pipeline.user import code

_ADVICE = "Check the data against what the model takes. If axis 0 is not a batch, give the shapes under `inputs`."


def save(name: str, source: Source, settings: SourceSettings, data: Dataset, folder: Path) -> Interface:
    interface = infer_signature(source.inputs, source.fallback, settings, data)
    takes = "; ".join(map(str, interface.inputs))
    with code.blaming(f"Running the model on {takes}", _ADVICE):
        try:  # two samples, since a squeeze() in the model drops the batch axis of one
            example = next(batches.samples(data, interface, interface.ranges, limit=2)).inputs
            outputs = tuple(source.save(folder, interface, example))
        except Exception:
            example = next(batches.samples(data, interface, interface.ranges, limit=1)).inputs
            outputs = tuple(source.save(folder, interface, example))
    interface = replace(interface, outputs=outputs)
    interface.save(folder)
    store.save_arrays(folder / store.EXAMPLE, example)
    say(f"{name} takes {takes}, and gives {', '.join(tensor.name for tensor in outputs)}.")
    return interface
