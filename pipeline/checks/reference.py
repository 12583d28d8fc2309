"""Run the source model on every batch, and make sure that the result is fit to check an engine against."""

from __future__ import annotations

import functools
import hashlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.checks.accuracy import Accuracy, why_unusable
from pipeline.config.engine import Nms, Preprocess
from pipeline.console import warn
from pipeline.data import batches, folders, pixels, sequences, store
from pipeline.data.batches import SAMPLES, Batch
from pipeline.data.feeds import Dataset
from pipeline.data.interface import Interface
from pipeline.data.ranges import Point, Ranges
from pipeline.detection import box_labels, nms
from pipeline.errors import BadSetting, PipelineError, ShapeError, is_out_of_memory
from pipeline.runtime.manifest import Array, Arrays
from pipeline.user import code

NO_TOP1 = "The `labels` give no sound top-1 accuracy"
_NARROW = "If the model does not take this shape, set min, max and step under `dims`, or the shape under `inputs`."


class _Output:
    """What is learnt about one output, batch by batch."""

    def __init__(self) -> None:
        self._axes: set[int] | None = None
        self._followed: dict[tuple[int, str], set[int]] | None = None
        self._scales: list[float] = []
        self._first: Array | None = None
        self._varies = self._compared = self._flat = False

    def follow(self, array: Array, point: Point) -> None:
        """Keep the pairs of an output axis and a dynamic axis whose sizes have agreed in every run."""
        pairs = {
            (position, axis): n for position, size in enumerate(array.shape) for axis, n in point.items() if size == n
        }
        known = {pair: set() for pair in pairs} if self._followed is None else self._followed
        self._followed = {pair: sizes | {pairs[pair]} for pair, sizes in known.items() if pair in pairs}

    def add(self, array: Array, rows: int | None, is_sample: bool) -> None:
        axes = {axis for axis, size in enumerate(array.shape) if size == rows}
        self._axes = axes if self._axes is None else self._axes & axes
        if not (is_sample and array.size):
            return
        finite = np.where(np.isfinite(array), array, 0).astype(np.float64)
        self._scales.append(float(np.sqrt(np.mean(finite**2))))
        for sample in finite if self.batch_axis == 0 else [finite]:
            if self._first is None:
                self._first, self._flat = np.array(sample), sample.size > 1 and not np.ptp(sample)
            elif not self._varies:
                self._compared = True
                self._varies = sample.shape != self._first.shape or not np.allclose(sample, self._first, 1e-5, 0)

    @property
    def batch_axis(self) -> int | None:
        return min(self._axes or (), default=None)

    def facts(self) -> store.OutputFacts:
        follows = [pair for pair, sizes in (self._followed or {}).items() if len(sizes) > 1]
        return store.OutputFacts(
            self.batch_axis, statistics.median(self._scales) if self._scales else 0.0, follows, self.weakness()
        )

    def weakness(self) -> str | None:
        if not self._scales:
            return "empty"
        if not any(self._scales):
            return "all zero"
        return "constant" if not self._varies and (self._compared or self._flat) else None


def record(
    run: Callable[[Arrays], Arrays],
    data: Dataset,
    interface: Interface,
    ranges: Ranges,
    preprocess: Preprocess | None,
    folder: Path,
    profiles: Sequence[Ranges] = (),
    nms_settings: Nms | None = None,
) -> store.ReferenceFacts:
    """Write each batch with the source model's outputs, one at a time."""
    steps, of_engine = 0, pixels.engine_interface(interface, preprocess)
    final = nms.engine_interface(of_engine, nms_settings)
    nms_settings = nms.settings_of(final)  # now with the output named
    if interface.state:
        to_engine = functools.partial(pixels.to_engine, interface=of_engine)
        with code.blaming("Running the model with its state fed back"):
            steps, data = sequences.record(run, to_engine, data, interface, ranges, folder)
    outputs = {tensor.name: _Output() for tensor in final.outputs}
    accuracy, samples, resized, truncated, digest = Accuracy(), 0, 0, 0, hashlib.sha256()
    entries: list[dict[str, object]] = []
    bad_labels, unlabelled, classless = None, 0, 0
    stream = batches.with_range_ends(
        batches.samples(data, replace(interface, random=False) if steps else interface, ranges),
        interface,
        ranges,
        profiles,
    )
    interface = of_engine
    for batch in stream:
        batch = replace(batch, inputs=pixels.to_engine(batch.inputs, interface))
        batch = replace(batch, outputs=_outputs(run, batch, interface))
        if nms_settings:
            batch = replace(batch, outputs=nms.apply(batch.outputs, nms_settings))
            truncated += int(batch.outputs["truncated"][: batch.rows].sum()) * (batch.role == SAMPLES)
        rows = batches.row_count(batch.inputs, interface) if interface.batch or interface.fixed_batch else None
        for name, output in outputs.items():
            output.add(batch.outputs[name], rows, batch.role == SAMPLES)
            output.follow(batch.outputs[name], batches.point_of(batch.inputs, interface))
        accuracy.add(batch, batch.outputs)
        bad_labels = bad_labels or (None if data.settings.labels or final.nms else why_unusable(batch))
        if batch.labels is not None and batch.labels.dtype.kind not in "biuf":
            batch = replace(batch, labels=None)
        samples += batch.rows * (batch.role == SAMPLES)
        if batch.role == SAMPLES:
            unlabelled += batch.rows * (batch.labels is None)
            classless += batch.rows if batch.labels is None else sum(bool((own < 0).all()) for own in batch.labels)
        resized += batch.rows * batch.resized
        for array in (*batch.inputs.values(), batch.labels) if batch.role == SAMPLES else ():
            digest.update(b"" if array is None else f"{array.dtype}{array.shape}".encode() + array.tobytes())
        entries.append(store.write_batch(folder, len(entries), batch))
    learnt = {name: output.facts() for name, output in outputs.items()}
    if final.nms:  # one class, or no truncation, is no weakness
        learnt = {name: own if name == "scores" else replace(own, weakness=None) for name, own in learnt.items()}
    if data.call and not all(own.weakness for own in learnt.values()):  # a decoder's first step caches constants
        learnt = {
            name: replace(own, weakness=None) if own.weakness == "constant" else own for name, own in learnt.items()
        }
    warnings = [
        f"The source model's '{name}' is {own.weakness} on every sample, so agreeing with it proves little. "
        "Check the weights, and use samples like the real ones."
        for name, own in learnt.items()
        if own.weakness
    ]
    if truncated:
        warnings.append(
            f"On {truncated} of {samples} samples, NMS reaches `max_candidates` or `max_detections`, and may lose "
            "detections. Raise those, or `min_score`. The output `truncated` says so for each image."
        )
    facts = store.ReferenceFacts(entries, learnt, samples, accuracy.value, warnings, digest.hexdigest(), steps)
    facts = replace(facts, unlabelled=unlabelled, classless=classless)
    if few := accuracy.value is not None and facts.too_few_labels(as_classes=True):
        facts, bad_labels = replace(facts, accuracy=None), few
    if bad_labels:
        warnings.append(f"{NO_TOP1}: {bad_labels}.")
    if data.spooled is None:
        warnings += filter(None, (folders.left_out(data.settings), box_labels.left_out(data.settings)))
    if interface.random:
        warnings.append("There is no `data`, so the inputs are random. They rarely show overflow; add real samples.")
    for axis, sizes in ranges.items():
        seen = interface.ranges[axis]
        if axis not in (interface.batch, *data.settings.dims, *data.limits) and (sizes.min, sizes.max) == (
            seen.min,
            seen.max,
        ):
            warnings.append(
                f"The range of '{axis}', {sizes}, comes from the samples, and the engine refuses other sizes. "
                "Set it under `dims`."
            )
    if resized:
        warnings.append(
            f"{resized} of {samples} samples lie outside `dims`, and were repeated or cropped to fit. "
            "Any labels of theirs are not used."
        )
    for text in warnings:
        warn(text)
    store.write_facts(folder, final, ranges, facts, profiles)
    return facts


def _outputs(run: Callable[[Arrays], Arrays], batch: Batch, interface: Interface) -> Arrays:
    where = batches.describe(batch, interface)
    try:
        with code.blaming("It"):
            outputs = run(pixels.to_model(batch.inputs, interface))
    except BadSetting:
        raise
    except PipelineError as error:
        if is_out_of_memory(error):
            raise BadSetting(("dims",), f"the source model runs out of memory on {where}. Lower the `max`.") from error
        raise ShapeError(f"The source model cannot run {where}. {error}\n{_NARROW}") from error
    if list(outputs) != [tensor.name for tensor in interface.outputs]:
        raise ShapeError(f"The source model gives other outputs for {where}: {', '.join(outputs)}. Set `outputs`.")
    for tensor, (name, array) in zip(interface.outputs, outputs.items(), strict=True):
        if array.ndim != len(tensor.shape) and interface.batch not in tensor.shape:
            raise ShapeError(
                f"The source model's '{name}' has {array.ndim} axes for {where}, and {len(tensor.shape)} elsewhere; an "
                f"engine's number is fixed. Give squeeze() its axis. {_NARROW}"
            )
        if array.dtype.kind == "f" and np.isnan(array).any():
            in_data = [key for key, a in batch.inputs.items() if a.dtype.kind == "f" and not np.isfinite(a).all()]
            fix = (
                f"The data's '{in_data[0]}' is not finite: clean it."
                if in_data
                else "Check the weights and the preprocessing."
            )
            raise ShapeError(
                f"The source model's '{name}' holds NaN for {where}, so it is no reference for an engine. "
                f"{fix if batch.role == SAMPLES or in_data else f'{fix} {_NARROW}'}"
            )
    return outputs
