"""Top-1 accuracy, for a classifier whose samples have labels."""

from collections.abc import Mapping

from pipeline.data.batches import Batch
from pipeline.runtime.manifest import Array


class Accuracy:
    """Counts the first output of shape [batch, classes] against one class index per sample."""

    def __init__(self) -> None:
        self._right = self._total = 0

    def add(self, batch: Batch, outputs: Mapping[str, Array], rows: list[int] | None = None) -> None:
        """Count a batch, or some of its rows."""
        rows = list(range(batch.rows)) if rows is None else rows
        labels = batch.labels
        if labels is None or labels.dtype.kind not in "iu" or labels.size != batch.rows:
            return
        for name in batch.outputs:
            scores = outputs.get(name)
            if scores is not None and scores.ndim == 2 and len(scores) >= batch.rows and scores.shape[1] > 1:
                self._right += int((scores[rows].argmax(axis=1) == labels.ravel()[rows]).sum())
                self._total += len(rows)
                return

    @property
    def value(self) -> float | None:
        return self._right / self._total if self._total else None
