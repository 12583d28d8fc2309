"""Top-1 accuracy, for a classifier whose samples have labels."""

from collections.abc import Mapping, Sequence

from pipeline.checks import ties
from pipeline.config.tolerances import Tolerances
from pipeline.data.batches import Batch
from pipeline.data.store import OutputFacts
from pipeline.runtime.manifest import Array


def _with_scores(batch: Batch, among: Sequence[str] = ()) -> list[str]:
    """Return the outputs of shape [batch, classes]."""
    named = ((name, batch.outputs.get(name)) for name in among or batch.outputs)
    return [n for n, a in named if a is not None and a.ndim == 2 and len(a) >= batch.rows and a.shape[1] > 1]


def why_unusable(batch: Batch) -> str | None:
    """Say what keeps a batch's labels from giving an accuracy."""
    if (labels := batch.labels) is None:
        return None
    if labels.dtype.kind not in "iu":
        return (
            f"they are {'text' if labels.dtype.kind in 'US' else labels.dtype}. Give each class's index, as an integer"
        )
    if labels.size != batch.rows:
        return f"each has the shape {list(labels.shape[1:])}. Give one class index for each sample"
    if not (names := _with_scores(batch)):
        return "no output has the shape [batch, classes]"
    name = max(names, key=lambda name: batch.outputs[name].shape[1])
    if labels.max() >= (classes := batch.outputs[name].shape[1]):
        return f"one is {labels.max()}, and '{name}' has {classes} classes. Number them from 0"
    return None


class Accuracy:
    """Counts the first output of shape [batch, classes] against one class index per sample."""

    def __init__(self, among: Sequence[str] = ()) -> None:
        self._among = among
        self._right = self._total = 0

    def add(self, batch: Batch, outputs: Mapping[str, Array], rows: list[int] | None = None) -> None:
        """Count a batch, or some of its rows."""
        rows = list(range(batch.rows)) if rows is None else rows
        if (name := _countable(batch, outputs, self._among)) and batch.labels is not None:
            labels = batch.labels.ravel()[rows]
            self._right += int((outputs[name][rows].argmax(axis=1) == labels).sum())
            self._total += int((labels >= 0).sum())  # a negative label marks padding

    @property
    def value(self) -> float | None:
        return self._right / self._total if self._total else None


class ClearDrop:
    """The accuracy that an engine loses against the source model, where the source's choice was no near-tie."""

    def __init__(self, facts: Mapping[str, OutputFacts], tolerances: Tolerances) -> None:
        self._facts, self._tolerances = facts, tolerances
        self._lost = self._total = 0

    def add(self, batch: Batch, outputs: Mapping[str, Array], rows: list[int]) -> None:
        if not (name := _countable(batch, outputs, self._tolerances.top1_outputs)) or batch.labels is None:
            return
        scores, labels = batch.outputs[name], batch.labels.ravel()[rows]
        want, got = scores[rows].argmax(axis=1), outputs[name][rows].argmax(axis=1)
        near = ties.are_near(
            scores[rows, want], scores[rows, got], self._facts[name].scale, self._tolerances.limit(name)
        )
        self._lost += int((want == labels)[~near].sum()) - int((got == labels)[~near].sum())
        self._total += int((labels >= 0).sum())

    @property
    def value(self) -> float:
        return max(self._lost, 0) / max(self._total, 1)


def _countable(batch: Batch, outputs: Mapping[str, Array], among: Sequence[str]) -> str | None:
    """Return the output that has the scores, if the batch has a class index for each sample."""
    labels, name = batch.labels, next(iter(_with_scores(batch, among)), None)
    if labels is None or labels.dtype.kind not in "iu" or labels.size != batch.rows or name is None:
        return None
    return name if name in outputs and outputs[name].shape == batch.outputs[name].shape else None
