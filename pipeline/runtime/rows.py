"""Take batches apart and put them together, along the axis whose samples validation has shown to be independent."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeline.runtime.manifest import Array, Arrays, Manifest, Tensor


def position(manifest: Manifest, tensor: Tensor) -> int | None:
    axis = manifest.findings.independent_axis
    return tensor.shape.index(axis) if axis in tensor.shape else None


def obstacle(manifest: Manifest) -> str | None:
    """Return why the engine's batches cannot be taken apart, or None."""
    if not (axis := manifest.findings.independent_axis):
        return (
            "validation has not shown that its samples are independent. Give it a dynamic batch of more than one "
            "sample, and load a folder that validation has written and not failed, such as artifacts/validate/<name>"
        )
    for tensor in (*manifest.inputs, *manifest.outputs):
        if tensor.shape.count(axis) > 1 or (tensor in manifest.outputs and axis not in tensor.shape):
            return f"{tensor} does not have one row for each sample. Remove it, or call the engine itself"
    return None


def count(manifest: Manifest, arrays: Arrays) -> int:
    """Return the size of a batch, and 0 for one of the wrong rank."""
    for tensor in manifest.inputs:
        if (axis := position(manifest, tensor)) is not None and arrays[tensor.name].ndim > axis:
            return int(arrays[tensor.name].shape[axis])
    return 0


def between(array: Array, axis: int | None, first: int, last: int) -> Array:
    """Return a view of some samples. A tensor with no batch axis belongs to them all."""
    return array if axis is None else array[(*[slice(None)] * axis, slice(first, last))]


def split(manifest: Manifest, arrays: Arrays, size: int) -> list[Arrays]:
    return [
        {t.name: between(arrays[t.name], position(manifest, t), first, first + size) for t in manifest.inputs}
        for first in range(0, count(manifest, arrays), size)
    ]


def join(manifest: Manifest, results: Sequence[Arrays]) -> Arrays:
    return {t.name: np.concatenate([r[t.name] for r in results], position(manifest, t)) for t in manifest.outputs}


def best_batch(waiting: int, sizes: Sequence[int], overhead: float) -> int:
    """Return the batch size that costs least for each waiting sample, if a call costs as much as `overhead` rows."""
    return min(sizes, key=lambda size: (overhead + size) / min(size, waiting))
