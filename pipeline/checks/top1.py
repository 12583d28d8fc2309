"""Tolerances on the predicted class: agreement with the source model, and the drop in accuracy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from pipeline.config.tolerances import Tolerances
from pipeline.data.batches import SAMPLES, Batch
from pipeline.data.store import Reference
from pipeline.errors import BadSetting, suggest
from pipeline.runtime.manifest import Array


def outputs_checked(reference: Reference, tolerances: Tolerances) -> list[str]:
    """Return the outputs that a top-1 tolerance covers: those named, else the first with scores, else with indices."""
    if not tolerances.bounds_top1 and (tolerances.min_accuracy is None or tolerances.metric):
        return []
    axis, tensors = tolerances.top1_axis, reference.interface.outputs
    kinds = {tensor.name: np.dtype(tensor.dtype).kind for tensor in tensors}
    scores = [t.name for t in tensors if kinds[t.name] == "f" and len(t.shape) > max(1, axis, -axis - 1)]
    usable = [*scores, *(name for name, kind in kinds.items() if kind != "f")]
    for name in tolerances.top1_outputs:
        if name not in usable:
            problem = f"'{name}' is no output with class scores on axis {axis}, or indices. {suggest(name, usable)}"
            raise BadSetting(("validate", "top1_outputs"), problem)
    if not usable:
        raise BadSetting(("validate",), f"no output has class scores on axis {axis}, or indices. Use `max_error`.")
    return list(tolerances.top1_outputs or usable[:1])


class Top1:
    """Counts one output's classes, one for each sample or for each of its positions."""

    def __init__(self, reference: Reference, name: str, axis: int) -> None:
        self.name, self._axis = name, axis
        self._batch_axis = reference.facts.outputs[name].batch_axis
        self._agreed = self._counted = self._lost = self._right = self._labelled = 0

    def _classes(self, array: Array, rows: list[int]) -> Array:
        if array.dtype.kind == "f":
            if array.shape[self._axis] < 2 or self._axis % array.ndim == self._batch_axis:
                problem = (
                    f"axis {self._axis} of '{self.name}' {list(array.shape)} holds no classes. Name the one that does."
                )
                raise BadSetting(("validate", "top1_axis"), problem)
            array = array.argmax(self._axis, keepdims=True)
        return array if self._batch_axis is None else np.moveaxis(array, self._batch_axis, 0)[rows]

    def add(self, batch: Batch, outputs: Mapping[str, Array], rows: list[int]) -> None:
        """Count some samples of a batch. An output of the wrong shape agrees nowhere."""
        if not rows:
            return
        want = self._classes(batch.outputs[self.name], rows).ravel()
        fits = outputs[self.name].shape == batch.outputs[self.name].shape
        got = self._classes(outputs[self.name], rows).ravel() if fits else np.full(want.shape, np.nan)
        self._agreed += int((got == want).sum())
        self._counted += want.size
        labels = None if batch.labels is None else batch.labels[rows].ravel()
        if labels is not None and labels.size == want.size and labels.dtype.kind in "biu":
            scores = batch.outputs[self.name]
            if scores.dtype.kind == "f" and labels.max(initial=0) >= (classes := scores.shape[self._axis]):
                problem = f"a label is {labels.max()}, and '{self.name}' has {classes} classes. Number them from 0."
                raise BadSetting(("data",), problem)
            self._lost += int((want == labels).sum()) - int((got == labels).sum())
            self._right += int((got == labels).sum())
            self._labelled += int((labels >= 0).sum())  # a negative label marks padding

    @property
    def disagreement(self) -> float | None:
        return (self._counted - self._agreed) / self._counted if self._counted else None

    @property
    def accuracy(self) -> float | None:
        return self._right / self._labelled if self._labelled else None

    @property
    def source_accuracy(self) -> float | None:
        return (self._right + self._lost) / self._labelled if self._labelled else None

    @property
    def accuracy_drop(self) -> float | None:
        return self._lost / self._labelled if self._labelled else None


class Ends:
    """Top-1 or a metric is taken over the samples, so it says nothing of other shapes. Those must be about as good."""

    _FACTOR = 2

    def __init__(self) -> None:
        self._samples: dict[str, float] = {}
        self._others: dict[str, tuple[float, str]] = {}

    def add(self, batch: Batch, errors: Mapping[str, float], where: str) -> None:
        for name, error in errors.items():
            if batch.role == SAMPLES:
                self._samples[name] = max(error, self._samples.get(name, 0))
            else:
                self._others[name] = max((error, where), self._others.get(name, (0, "")))

    def beside_samples(self, tolerances: Tolerances) -> Iterator[tuple[str, float, float, str]]:
        """Yield each output with its worst error on another shape, the most that is allowed, and that shape."""
        for name, (error, where) in sorted(self._others.items()):
            if name in self._samples:
                yield name, error, max(tolerances.limit(name), self._FACTOR * self._samples[name]), where
