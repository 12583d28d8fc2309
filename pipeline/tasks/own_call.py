"""Hold the route that is served, from a raw sample to its answer, to the public call of the model's own library.

The model that will be exported stands in for the engine. Validation later holds the engine to that model.
"""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline import tasks
from pipeline.config import locations
from pipeline.config.model import DataSettings, SourceSettings
from pipeline.config.task_kinds import GENERATING, ONLY_PAIRS, PROCESSOR, WINDOWED
from pipeline.data import folders, ranges, raw
from pipeline.data.interface import Interface
from pipeline.data.probing import Run
from pipeline.data.token_rows import MASK
from pipeline.errors import BadSetting
from pipeline.runtime import Engine
from pipeline.runtime.host_engine import HostEngine
from pipeline.runtime.manifest import BuiltFor, Manifest
from pipeline.tasks import text
from pipeline.tasks.answers import NoAnswer
from pipeline.tasks.processors import Pretrained
from pipeline.tasks.serving import Task
from pipeline.user import code

BATCH = 64  # of a library's call that is timed
_NEW_TOKENS, _TIMED_TOKENS = 8, 32
LEAST_SCORE = 0.001  # so that even a weak detector has boxes to compare
_SAMPLES = 2
_TEXTS = ("The cat sat on the mat.", "A dog")  # for a model whose samples are arrays
_LONGEST = 512  # a text that is cut at a greater length takes too long on the CPU
_VECTOR_ERROR, _SCORE_ERROR, _BOX_ERROR = 1e-3, 2e-3, 1.5  # the pipelines of Transformers cut a box to whole pixels
_BEST = 3
_SPECIAL_TOKENS = 4


class LibraryCall(NamedTuple):
    """What users call today, from raw samples to answers."""

    name: str
    answers: Callable[[Sequence[Any]], list[Any]]


def placed(module: Any, on_gpu: bool) -> Any:
    """A library's call is the reference in fp32 on the CPU, and is timed in fp16 on the GPU."""
    return module.half().to("cuda") if on_gpu else module.float()


def in_batches(samples: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [samples[first : first + size] for first in range(0, len(samples), size)]


def with_padding_tried(interface: Interface, run: Run, folder: Path) -> Interface:
    """Record whether a text model gives the same outputs for a padded text. One with convolutions may not."""
    task, axis = interface.task, interface.inputs[0].shape[-1]
    if "padding" not in task or axis not in interface.ranges:
        return interface
    form = text.TextFormat(Pretrained(str(folder / PROCESSOR)), task, (sizes := interface.ranges[axis]).max)
    tokens, names = form.tokens(_TEXTS[1:]), [tensor.name for tensor in interface.inputs]
    is_ignored = form.has_padding and MASK in names and set(names) <= tokens.values.keys()
    if is_ignored:
        length, rows = int(tokens.lengths[0]), np.zeros(interface.fixed_batch or 1, int)
        with code.blaming("Running the model on a padded text"):
            plain, padded = (run(form.padded(tokens, n, rows, names)) for n in (length, min(length + 8, sizes.max)))
        for name, wanted in plain.items():
            real = tuple(slice(-n, None) if form.pads_left else slice(n) for n in wanted.shape)
            is_ignored &= bool(np.linalg.norm(padded[name][real] - wanted) <= _VECTOR_ERROR * np.linalg.norm(wanted))
    return replace(interface, task={**task, "ignores_padding": is_ignored})


def check(source: SourceSettings, data: DataSettings, interface: Interface, run: Run, folder: Path) -> None:
    """`folder` has the processor. With `weights`, the model is no longer the one that its library would load."""
    if "padding" in interface.task:  # `inputs` may give the engine a lower limit
        axis = interface.inputs[0].shape[-1]
        interface = replace(
            interface,
            task={**interface.task, "max_length": interface.ranges[axis].max if isinstance(axis, str) else axis},
        )
    module, samples = tasks.named(source.task), _samples(source, data, interface)
    if not samples or source.weights or source.part == "encoder":
        return
    with code.blaming("Comparing the task with its library's own call"), tempfile.TemporaryDirectory() as scratch:
        parts = [(module.encoder(source, interface, Path(scratch)), Path(scratch))] if source.part else []
        # Settings that stand for a processor have been held to its pixels, which is a closer check than this one.
        parts.append((stand_in(interface if data.images else replace(interface, images={}), run), folder))
        options = {"threshold": LEAST_SCORE, "top_k": None, "max_new_tokens": new_tokens(interface)}
        try:
            with Task([engine for engine, _ in parts], [own for _, own in parts]) as task:
                ours = task.predict(samples, **options)
        except NoAnswer:
            return
        call, answers = module.library_call(source, interface, on_gpu=False)
        theirs = answers(samples)
    for sample, own, wanted in zip(samples, ours, theirs, strict=True):
        if fault := difference(own, wanted):
            problem = f"for {str(sample)!r:.80}, an engine would not answer as {call} does: {fault}."
            raise BadSetting(
                ("task",),
                f"{problem} The model needs a step that `task: {source.task}` lacks. Give `source` a function that "
                "builds it, and `data` one that prepares its inputs.",
            )


def new_tokens(interface: Interface, on_gpu: bool = False) -> int:
    return max(1, min(_TIMED_TOKENS if on_gpu else _NEW_TOKENS, int(interface.task.get("max_length", 0)) // 3))


def stand_in(interface: Interface, run: Run) -> Engine:
    profiles = ranges.profiles(interface, interface.ranges, {})
    ends = interface.inputs, interface.outputs, interface.ranges, profiles
    own: dict[str, Any] = {"state": interface.state, "task": interface.task, "preprocessing": interface.images}
    return Engine(HostEngine(Manifest("source", "", "fp32", "", *ends, {}, {}, BuiltFor(""), **own), run))


def _samples(source: SourceSettings, data: DataSettings, interface: Interface) -> list[Any]:
    """Return none where the user has said how samples are prepared, unless that is meant to be as Ultralytics does."""
    if data.images:
        is_letterbox = data.images.resize == "letterbox" and data.images.sampling == "opencv"
        is_a_yolo = is_letterbox and locations.is_ultralytics(Path(source.source))
        return folders.sample_files(data)[:_SAMPLES] if is_a_yolo else []
    kind, files = folders.for_a_processor(data) or (None, [])
    if kind in ("images", "audio"):
        return files[: _SAMPLES if kind == "images" else 1]
    if not (limit := interface.task.get("max_length")):
        return []
    given = raw.texts_of(data, source.task, _SAMPLES) or [_TEXTS if source.task in ONLY_PAIRS else t for t in _TEXTS]
    if source.task in WINDOWED:  # the library cuts a long text
        fitting = (limit - _SPECIAL_TOKENS) // (2 if source.task in ONLY_PAIRS else 1)
        if not (tokenizer := Pretrained.of(source).tokenizer).is_fast:
            return []

        def start(own: str) -> str:
            spans = tokenizer(own, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
            return own[: spans[:fitting][-1][1]] if spans else own

        return [start(own) if isinstance(own, str) else tuple(map(start, own)) for own in given]
    if source.task in GENERATING:
        tokenizer, most = Pretrained.of(source).tokenizer, max(1, min(8, limit // 3))
        starts = tokenizer(given, add_special_tokens=False)["input_ids"]
        return [tokenizer.decode(own[: max(1, most - number)]) for number, own in enumerate(starts)]  # so one is padded
    *query, last = [given[0]] if isinstance(given[0], str) else given[0]
    long = " ".join(itertools.islice(itertools.cycle(last.split()), limit + 1))
    return [*given, *[(query[0], long) if query else long] * (limit <= _LONGEST)]


def difference(ours: Any, theirs: Any) -> str | None:
    if isinstance(theirs, str):
        return None if ours == theirs else f"it writes {ours!r}, and not {theirs!r}"
    if isinstance(theirs, np.floating):
        is_close = np.isclose(ours, theirs, rtol=_SCORE_ERROR, atol=_SCORE_ERROR)
        return None if is_close else f"it scores {ours:.4g}, and not {theirs:.4g}"
    if isinstance(theirs, np.ndarray):
        if ours.shape != theirs.shape:
            return f"its vector has {ours.size} values, and not {theirs.size}"
        error = np.linalg.norm(ours - theirs) / max(float(np.linalg.norm(theirs)), 1e-9)
        return None if error <= _VECTOR_ERROR else f"its vector has an error of {error:.2g}"
    ours, theirs = ([own] if isinstance(own, dict) else own for own in (ours, theirs))
    best = sorted(theirs, key=lambda each: -each["score"])[:_BEST]
    for some, others, verb in ((best, ours, "lacks"), (ours[:1], theirs, "has")):
        for each in some:
            if abs(each["score"]) > 2 * LEAST_SCORE and not _is_among(each, others):
                return f"it {verb} {each}"
    return None


def _is_among(wanted: dict[str, Any], found: Sequence[dict[str, Any]]) -> bool:
    return any(
        all(each[key] == own for key, own in wanted.items() if key not in ("score", "box"))
        and abs(each["score"] - wanted["score"]) <= _SCORE_ERROR * max(1, abs(wanted["score"]))
        and np.allclose(each.get("box", 0), wanted.get("box", 0), rtol=0, atol=_BOX_ERROR)
        for each in found
    )
