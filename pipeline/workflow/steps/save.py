"""Learn a model's inputs and outputs, and save a snapshot that all later steps start from."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.config import locations
from pipeline.config.task_kinds import PROCESSOR
from pipeline.console import say
from pipeline.data import batches, probing, sequences, store
from pipeline.data.feeds import Dataset
from pipeline.data.infer_signature import infer_signature
from pipeline.data.interface import Interface
from pipeline.errors import PipelineError
from pipeline.files import hash_json, write_json
from pipeline.runtime.manifest import Arrays
from pipeline.sources import common
from pipeline.sources.base import Snapshot, Source, TakesPythonValues
from pipeline.tasks import own_call
from pipeline.user import code
from pipeline.workflow.job import Job
from pipeline.workflow.key import planned

_ADVICE = "Check the data against what the model takes. If axis 0 is not a batch, give the shapes under `inputs`."


def _may_pair_samples(interface: Interface) -> bool:
    """Whether inputs of several kinds have the batch axis, and an output could hold a score for each pair."""
    batched = (tensor for tensor in interface.inputs if interface.batch in tensor.shape)
    kinds = {t.name if t.dtype.startswith("float") else t.shape for t in batched}  # tokens and their mask are one
    return len(kinds) > 1 and any(len(tensor.shape) == 2 for tensor in interface.outputs)


def _constants(source: Source, data: Dataset) -> tuple[dict[str, Any], list[str]]:
    if isinstance(source, TakesPythonValues) and data.settings.data and not data.task:
        for feed in data.feeds():
            return source.constants(feed)
    return {}, []


def _write_behaviour(model: Snapshot, example: Arrays, path: Path) -> None:
    """In the caller's process a function can read what no trace shows, so the cache also goes by what it has built."""
    attributes, outputs = model.attributes(), model.run(example).values()
    write_json(path, hash_json([attributes, [hashlib.sha256(array.tobytes()).hexdigest() for array in outputs]]))


def run(job: Job) -> None:
    settings, folder = planned(job.key.settings.source), job.output
    source, data = job.source(), job.dataset()
    constants, numbers = _constants(source, data)
    data = data.without(constants)
    state = dict(data.task.get("state", settings.state))
    data = sequences.starts(data, state, source.inputs or (), settings) if state and data.settings.data else data
    interface = infer_signature(
        data.inputs if source.inputs is None else source.inputs, source.fallback, settings, data
    )
    scalars = tuple(tensor.name for tensor in interface.inputs if tensor.name in numbers and not tensor.shape)
    interface = replace(interface, constants=constants, call=dict(data.call), python_numbers=scalars)
    takes = "; ".join(map(str, interface.inputs))
    with code.blaming(f"Running the model on {takes}", _ADVICE):
        try:  # two samples, since a squeeze() in the model drops the batch axis of one
            example = next(batches.samples(data, interface, interface.ranges, limit=2)).inputs
            outputs = tuple(source.save(folder, interface, example))
        except PipelineError:
            raise
        except Exception:
            example = next(batches.samples(data, interface, interface.ranges, limit=1)).inputs
            outputs = tuple(source.save(folder, interface, example))
    interface = replace(interface, outputs=outputs, mixes_samples=source.mixes_samples)
    task, images = (
        {key: value for key, value in data.task.items() if key != "state"},
        data.settings.images or data.images,
    )
    interface = replace(interface, state=state, task=task, images=images.to_json() if images else {})
    sequences.check_names(interface)
    if data.processor is not None:  # so that it is versioned with the engine, and serving needs no hub
        data.processor.save_pretrained(folder / PROCESSOR)
    restored = functools.cache(functools.partial(source.restore, folder, interface))
    if "padding" in task:
        interface = own_call.with_padding_tried(interface, restored().run, folder)
    if task.get("name"):
        own_call.check(settings, data.settings, interface, restored().run, folder)
    if interface.batch and batches.row_count(example, interface) == 2 and common.may_be_one_per_sample(outputs, 2):
        interface = probing.with_one_sample_at_a_time(restored().run, example, interface)
        example = next(batches.samples(data, interface, interface.ranges, limit=2)).inputs
    if _may_pair_samples(interface):
        interface = probing.with_batches_apart(restored().run, example, interface)
    if locations.function(settings.source) and not job.workspace.own_process:
        _write_behaviour(restored(), example, folder / store.BEHAVIOUR)
    interface.save(folder)
    store.save_arrays(folder / store.EXAMPLE, example)
    takes = "; ".join(map(str, interface.inputs))
    say(f"{job.name} takes {takes}, and gives {', '.join(tensor.name for tensor in interface.outputs)}.")
