"""`validate.metric`: score the whole held-out set against its labels, for an engine and for the source model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np

from pipeline.checks.findings import Findings
from pipeline.config.tolerances import COCO, Tolerances
from pipeline.data.batches import Batch
from pipeline.data.store import Reference
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array, Arrays
from pipeline.user import code

_SETTING = ("validate", "metric")


class Metric:
    """Gathers the samples, and calls `function(outputs, labels)` once for each side."""

    def __init__(self, function: Callable[..., object], tolerances: Tolerances, reference: Reference) -> None:
        self._function, self._tolerances = function, tolerances
        self._axes = {name: facts.batch_axis for name, facts in reference.facts.outputs.items()}
        self._own, self._source = ({name: list[Array]() for name in self._axes} for _ in range(2))
        self._labels: list[Array] = []
        self._unlabelled = 0

    def add(self, batch: Batch, outputs: Arrays, rows: list[int]) -> None:
        if batch.labels is None:
            self._unlabelled += len(rows)
            return
        self._labels += [batch.labels[row] for row in rows]
        for gathered, given in ((self._own, outputs), (self._source, batch.outputs)):
            for name, axis in self._axes.items():
                if axis is None and batch.rows > 1:
                    raise BadSetting(_SETTING, f"'{name}' has no row for each sample. Leave it out with `outputs`.")
                gathered[name] += [given[name] if axis is None else given[name].take(row, axis) for row in rows]

    def check(self, findings: Findings) -> None:
        if self._unlabelled and not self._labels:
            raise BadSetting(_SETTING, "the samples have no `labels` to be scored against. Add them.")
        if not self._labels:
            return
        limits, name = self._tolerances, "mAP" if self._tolerances.metric == COCO else str(self._tolerances.metric)
        source, own = self._score(self._source), self._score(self._own)
        if not math.isfinite(source):
            raise BadSetting(_SETTING, f"it gives {source} for the source model. Correct it, or the `labels`.")
        findings.source_accuracy, findings.accuracy = source, own if math.isfinite(own) else None
        if not math.isfinite(own):
            findings.fail(("", "metric"), f"{name} is {own}")
            return
        most = limits.max_metric_drop or 0
        text = f"{name} falls from {source:.4g} to {own:.4g}, by more than max_metric_drop {most:g}"
        findings.spend(("", "metric"), max(source - own, 0), most, text)
        if limits.min_accuracy is not None and own < limits.min_accuracy:
            findings.fail(("", "min_accuracy"), f"{name} is {own:.4g}, below min_accuracy {limits.min_accuracy:g}")

    def _score(self, outputs: dict[str, list[Array]]) -> float:
        with code.blaming(str(self._tolerances.metric)):
            named = {name: _stacked(samples) for name, samples in outputs.items()}
            result = self._function(named, _stacked(self._labels), **self._tolerances.metric_args)
        if not isinstance(result, Real):
            raise BadSetting(_SETTING, f"it returned {result!r}. Return one number, which is higher for better.")
        return float(result)


def _stacked(samples: Sequence[Array]) -> Array | list[Array]:
    """Return copies, as one array where the shapes allow it."""
    return np.stack(samples) if len({a.shape for a in samples}) == 1 else [a.copy() for a in samples]
