"""Match a feed to a model's inputs: names, axes and dtypes."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.arrays import UNNAMED, StoredArray
from pipeline.data.feeds import LABELS, Feed
from pipeline.data.interface import Declared
from pipeline.data.pixels import TO_NCHW
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array, Tensor

Stored = Array | StoredArray


class Aligned(NamedTuple):
    origin: str
    inputs: dict[str, Stored]
    labels: Stored | None
    unused: list[str]


def align(feed: Feed, wanted: Sequence[Declared | Tensor], nhwc: Sequence[str] = ()) -> Aligned:
    """Return one array for each input, with the axes that the input has."""
    names = [tensor.name for tensor in wanted]
    arrays = dict(feed.arrays)
    labels = None if LABELS in names else arrays.pop(LABELS, None)
    if len(names) == 1 and len(arrays) == 1:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if missing := [name for name in names if name not in arrays]:
        holds = ", ".join("an unnamed array" if name == UNNAMED else f"'{name}'" for name in arrays) or "nothing"
        raise BadSetting(
            ("data",),
            f"{feed.origin} lacks the input {', '.join(map(repr, missing))}; it holds {holds}. "
            "Name each array after its input.",
        )
    inputs = {t.name: _shaped(arrays[t.name], t, t.name in nhwc, feed.origin) for t in wanted}
    return Aligned(feed.origin, inputs, labels, [name for name in arrays if name not in names])


def _shaped(array: Stored, tensor: Declared | Tensor, nhwc: bool, origin: str) -> Stored:
    if array.dtype.kind not in "biuf":
        raise BadSetting(("data",), f"'{tensor.name}' in {origin} holds {array.dtype}. An engine takes numbers only.")
    if 0 in array.shape[:1]:
        raise BadSetting(("data",), f"'{tensor.name}' in {origin} is empty, with shape {list(array.shape)}. Remove it.")
    if tensor.shape is None:
        return array
    for candidate in _readings(array, tensor.shape, nhwc):
        # A longer axis 0 may be several batches of a fixed size.
        axes = list(zip(tensor.shape, candidate.shape, strict=False))[1:]
        if len(candidate.shape) == len(tensor.shape) and all(a == n for a, n in axes if isinstance(a, int)):
            return typing.cast(Stored, candidate)
    expected = ", ".join("?" if axis is None else str(axis) for axis in tensor.shape)
    raise BadSetting(
        ("data",),
        f"'{tensor.name}' in {origin} has shape {list(array.shape)}, and the model takes [{expected}]. "
        "Correct the data, or the shape under `inputs`.",
    )


def _readings(array: Any, shape: tuple[int | str | None, ...], nhwc: bool) -> Iterator[Any]:
    """Yield the array as it is, as one sample without its batch axis, and as the channels-last form of either."""
    if len(array.shape) == len(shape) - 1 and (shape[0] == 1 or not isinstance(shape[0], int)):
        array = np.asarray(array)[None]
    yield array
    if nhwc and len(array.shape) == 4:
        yield _ChannelsFirst(array)


class _ChannelsFirst:
    """A stored NHWC array that reads as NCHW."""

    def __init__(self, array: Stored) -> None:
        self._array, self.dtype = array, array.dtype
        self.shape = tuple(array.shape[axis] for axis in TO_NCHW)

    def __getitem__(self, rows: slice) -> Array:
        return self._array[rows].transpose(TO_NCHW)

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self[:]


def cast(array: Array, tensor: Tensor, origin: str) -> Array:
    """Return a fresh C-ordered array of the input's dtype. Values that the dtype cannot hold are refused."""
    with np.errstate(all="ignore"):
        result = np.array(array, dtype=tensor.dtype, order="C")
    if array.dtype != result.dtype:
        if result.dtype.kind == "f":
            kept = np.array_equal(np.isinf(result), np.isinf(array))
        else:
            kept = np.array_equal(result, array)
        if not kept:
            raise BadSetting(
                ("data",),
                f"'{tensor.name}' in {origin} holds {array.dtype} values that the model's {tensor.dtype} cannot. "
                "Correct the data, or the dtype under `inputs`.",
            )
    return result
