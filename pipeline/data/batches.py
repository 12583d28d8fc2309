"""Cut the data into batches that an engine takes, and build the batches at the ends of its range."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.data import decoder_steps, feeds, synthetic, token_rows
from pipeline.data.align import Aligned, align, cast
from pipeline.data.interface import Interface
from pipeline.data.ranges import Point, Ranges, checked_points
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array, Arrays, related

SAMPLES = "samples"


@dataclass(frozen=True)
class Batch:
    role: str  # `samples`, or the point of the range that it tests: min, opt, max or between
    inputs: Arrays
    rows: int = 1  # how many samples it holds, not counting repeats that fill it
    labels: Array | None = None
    outputs: Arrays = field(default_factory=dict)  # the source model's
    resized: bool = False  # its samples lay outside the range


def point_of(inputs: Mapping[str, Array], interface: Interface) -> Point:
    """Return the size of each dynamic axis."""
    pairs = (pair for t in interface.inputs for pair in zip(t.shape, inputs[t.name].shape, strict=True))
    return {axis: size for axis, size in pairs if isinstance(axis, str)}


def row_count(inputs: Mapping[str, Array], interface: Interface) -> int:
    return point_of(inputs, interface)[interface.batch] if interface.batch else interface.fixed_batch or 1


def describe(batch: Batch, interface: Interface) -> str:
    sizes = ", ".join(f"{axis}={size}" for axis, size in point_of(batch.inputs, interface).items())
    role = "the samples" if batch.role == SAMPLES else f"the {batch.role} shape"
    return f"{role} ({sizes})" if sizes else role


def resize(inputs: Mapping[str, Array], interface: Interface, point: Mapping[str, int]) -> Arrays:
    """Repeat or crop the inputs along the axes in `point`, and along a fixed batch that is not full."""
    resized = {}
    for tensor in interface.inputs:
        array = inputs[tensor.name]
        for position, axis in enumerate(tensor.shape):
            size = point.get(axis, array.shape[position]) if isinstance(axis, str) else axis
            if size and not array.shape[position]:
                array = np.zeros((*array.shape[:position], size, *array.shape[position + 1 :]), array.dtype)
            elif size != array.shape[position]:
                array = np.take(array, np.arange(size) % array.shape[position], position)
        resized[tensor.name] = array
    for axis, before in point_of(inputs, interface).items():
        if axis != interface.batch and 0 < (size := point.get(axis, before)) < before:
            for tensor in (tensor for tensor in interface.inputs if axis not in tensor.shape):
                is_a_shape = tensor.name in interface.values
                resized[tensor.name] = (
                    resized[tensor.name] if is_a_shape else _within(resized[tensor.name], before, size)
                )
    return resized


def _within(array: Array, before: int, size: int) -> Array:
    """Integers that fit an axis may be its lengths or indices, so they are kept within it when it is cropped."""
    if array.dtype.kind != "i" or not array.size or not size <= array.max() <= before:
        return array
    return np.asarray(np.minimum(array, size if array.max() == before or size == 1 <= array.min() else size - 1))


def take_rows(inputs: Mapping[str, Array], interface: Interface, rows: list[int]) -> Arrays:
    axes = {tensor.name: interface.batch_axis(tensor) for tensor in interface.inputs}
    return {name: inputs[name] if axis is None else np.take(inputs[name], rows, axis) for name, axis in axes.items()}


def samples(data: feeds.Dataset, interface: Interface, ranges: Ranges, limit: int | None = None) -> Iterator[Batch]:
    """Yield all samples at their own size, or at the nearest one in range."""
    most = ranges[interface.batch].max if interface.batch else interface.fixed_batch or 1
    left = limit or data.settings.max_samples
    for feed in synthetic.read(interface) if interface.random else data.feeds():
        for batch in _cut(align(feed, interface.inputs, interface.nhwc), interface, most, left):
            own = point_of(batch.inputs, interface)
            point = related(ranges, {axis: ranges[axis].nearest(size) for axis, size in own.items()})
            resized = any(point[axis] != size for axis, size in own.items() if axis != interface.batch)
            inputs = resize(batch.inputs, interface, point)
            yield replace(batch, inputs=inputs, resized=resized, labels=None if resized else batch.labels)
            left = None if left is None else left - batch.rows
        if left == 0:
            return


def _cut(feed: Aligned, interface: Interface, most: int, limit: int | None) -> Iterator[Batch]:
    axes = {tensor.name: interface.batch_axis(tensor) for tensor in interface.inputs}
    total = next((feed.inputs[name].shape[axis] for name, axis in axes.items() if axis is not None), None)
    labels = feed.labels
    if labels is not None and labels.shape == () and total in (1, None):
        labels = np.asarray(labels)[None]
    if labels is not None and total and labels.shape[:1] != (total,):
        problem = f"{feed.origin} has {total} samples, and labels of shape {list(labels.shape)}. Give one label each."
        raise BadSetting(("data",), problem)
    # Only slices along axis 0 can be read from a file piece by piece.
    arrays = {name: array if axes[name] == 0 else np.asarray(array) for name, array in feed.inputs.items()}
    total = min(total or 1, limit or total or 1)
    for start in range(0, total, most):
        rows = slice(start, min(start + most, total))
        inputs = {}
        for tensor in interface.inputs:
            array, axis = arrays[tensor.name], axes[tensor.name]
            piece = (
                array[rows] if axis == 0 else np.asarray(array)[(*[slice(None)] * (axis or 0), rows if axis else ...)]
            )
            inputs[tensor.name] = cast(piece, tensor, feed.origin)
        given = np.array(labels[rows]) if labels is not None and labels.shape != () else None
        yield Batch(SAMPLES, inputs, rows.stop - start, given)


def with_range_ends(
    batches: Iterator[Batch], interface: Interface, ranges: Ranges, profiles: Sequence[Ranges] = ()
) -> Iterator[Batch]:
    """Yield a batch at each checked point of the range, made of the first samples, and then all samples."""
    needed = ranges[interface.batch].max if interface.batch else 1
    first: list[Batch] = []
    for batch in batches:
        first.append(batch)
        if (needed := needed - batch.rows) <= 0:
            break
    for role, point in checked_points(ranges, profiles) if ranges else []:
        inputs = joined(first, interface, point)
        yield Batch(role, inputs, row_count(inputs, interface))
    yield from itertools.chain(first, batches)
    for end in ("min", "max") if interface.stated_values else ():
        inputs = dict(first[0].inputs)
        for name in interface.stated_values:
            inputs[name] = np.array(getattr(interface.values[name], end), inputs[name].dtype).reshape(
                inputs[name].shape
            )
        yield Batch(f"{end} values'", inputs, first[0].rows)


def without_repeats(run: Callable[[Arrays], Arrays]) -> Callable[[Arrays], Arrays]:
    """Do not run the largest batch twice: the one at the range's max is often the first batch of samples too.

    This is for the source model and for graphs. An engine is run every time, as it has state that could go wrong.
    """
    largest: tuple[int, Arrays, Arrays] = -1, {}, {}

    def run_once(feed: Arrays) -> Arrays:
        nonlocal largest
        size, (most, inputs, outputs) = sum(array.size for array in feed.values()), largest
        if size == most and all(np.array_equal(array, inputs[name]) for name, array in feed.items()):
            return outputs
        outputs = run(feed)
        if size > most:
            largest = size, feed, outputs
        return outputs

    return run_once


def joined(batches: list[Batch], interface: Interface, point: Point) -> Arrays:
    """Make one batch at a point, from as many different samples as it holds."""
    if token_rows.are_texts(batches[0].inputs, interface.task):
        return token_rows.batch([own.inputs for own in batches], interface.task, *interface.inputs[0].at(point))
    others = {axis: size for axis, size in point.items() if axis != interface.batch}
    pieces = [resize(batch.inputs, interface, others) for batch in batches[: point.get(interface.batch or "", 1)]]
    if decoder_steps.are_steps(interface):
        steps = [own.inputs for own in batches]
        pieces = [decoder_steps.refilled(piece, steps, number) for number, piece in enumerate(pieces)]
    inputs = dict(pieces[0])
    for tensor in interface.inputs:
        if interface.batch in tensor.shape:
            inputs[tensor.name] = np.concatenate([piece[tensor.name] for piece in pieces], interface.batch_axis(tensor))
    return resize(inputs, interface, point)
