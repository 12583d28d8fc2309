"""Work out a model's inputs from the `inputs` setting, the model itself, and the shapes in the data."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from pipeline.config.dims import sums
from pipeline.config.model import Input, SourceSettings
from pipeline.console import warn
from pipeline.data import feeds, ranges, synthetic
from pipeline.data.align import Aligned, align
from pipeline.data.arrays import UNNAMED
from pipeline.data.interface import BATCH, Declared, Interface
from pipeline.errors import BadSetting, suggest
from pipeline.runtime.manifest import Bounds, Range, Shape, Tensor

DEFAULT_MAX_BATCH = 32
_MAX_SHAPE_VALUES = 8  # TensorRT's tensors have at most 8 axes
ANONYMOUS = re.compile(r"unk__?\d+|\?|-1|None|(p2o\.)?DynamicDimension\.\d+|.*_dynamic_axes_\d+|s\d+")
NOT_A_BATCH = re.compile("seq|past|time|len|sample|frame|token|node|point|box", re.IGNORECASE)
Axis = int | str | None


class Seen:
    """What the data shows: each combination of input shapes, and the values of short integer inputs."""

    def __init__(self, aligned: Iterable[Aligned], limit: int | None) -> None:
        self.shapes: Counter[tuple[Shape, ...]] = Counter()
        self.dtypes: dict[str, str] = {}
        self.values: dict[str, Counter[Shape]] = {}
        self.origins: dict[tuple[Shape, ...], str] = {}
        self.unused: set[str] = set()
        for feed in itertools.islice(aligned, limit):
            shapes = tuple(tuple(array.shape) for array in feed.inputs.values())
            self.shapes[shapes] += 1
            self.origins.setdefault(shapes, feed.origin)
            self.unused.update(feed.unused)
            for name, array in feed.inputs.items():
                self.dtypes.setdefault(name, array.dtype.name)
                if array.dtype.kind == "i" and len(array.shape) <= 1 and sum(array.shape) <= _MAX_SHAPE_VALUES:
                    self.values.setdefault(name, Counter())[tuple(np.asarray(array).ravel().tolist())] += 1

    def sizes(self, index: int, axis: int) -> Shape:
        """Return the size of one axis of one input, in each combination."""
        return tuple(shapes[index][axis] for shapes in self.shapes)


def infer_signature(
    declared: Sequence[Declared] | None, fallback: Declared, source: SourceSettings, dataset: feeds.Dataset
) -> Interface:
    """Return the model's inputs. `declared` is None for a model that does not list them.

    For such a model, `fallback` names a lone unnamed array and gives the dtype of its floats.
    """
    data = dataset.settings
    stream = dataset.feeds() if data.data else iter(())
    first = next(stream, None)
    if data.data and first is None:
        raise BadSetting(("data",), f"{data.data} gave no samples. It must yield at least one dict of arrays.")
    if declared is None:
        declared = _from_feed(first, source, fallback)
    wanted = _with_settings(declared, source)
    stream = itertools.chain([first], stream) if first else synthetic.shapes(wanted, data.dims)
    seen = Seen((align(feed, wanted, source.nchw) for feed in stream), data.max_samples)
    if seen.unused:
        warn(f"The data holds {', '.join(map(repr, sorted(seen.unused)))}, which the model does not take.")
    shapes, batch, fixed_batch = _name_axes(wanted, seen, source)
    inputs = tuple(Tensor(t.name, _dtype(t, seen), shape) for t, shape in zip(wanted, shapes, strict=True))
    interface = Interface(inputs, batch, fixed_batch, {}, {}, random=not data.data, nhwc=source.nchw)
    interface = replace(
        interface,
        ranges={axis: _limited(own, dataset.limits.get(axis)) for axis, own in _ranges(interface, seen).items()},
        values=_values(inputs, seen, source.inputs),
    )
    interface = replace(interface, stated_values=tuple(name for name, given in source.inputs.items() if given.values))
    if interface.random:
        synthetic.check(interface, data.dims)
    return replace(interface, ranges=ranges.resolve(interface, data.dims if interface.random else sums(data.dims)))


def _limited(seen: Range, limit: Range | None) -> Range:
    """A limit with no `opt` is tuned for the samples, and holds them all."""
    if limit is None or limit.opt:
        return limit or seen
    low, high = min(limit.min, seen.min), max(limit.max, seen.max)
    return Range(low, seen.opt, high, math.gcd(limit.step, *(size - low for size in (limit.min, *seen.opt, high))))


def _from_feed(first: feeds.Feed | None, source: SourceSettings, fallback: Declared) -> list[Declared]:
    arrays = {k: v for k, v in (first.arrays if first else {}).items() if k != feeds.LABELS or k in source.inputs}
    if len(arrays) == 1 and (len(source.inputs) == 1 or UNNAMED in arrays):
        arrays = {next(iter(source.inputs), fallback.name): next(iter(arrays.values()))}
    names = list(dict.fromkeys([*source.inputs, *arrays]))
    if not names:
        raise BadSetting(("data",), "this model does not list its inputs. Give `data`, or their shapes under `inputs`.")
    floats = {name for name, array in arrays.items() if array.dtype.kind == "f"}
    return [Declared(name, fallback.dtype if name in floats else None) for name in names]


def _with_settings(declared: Sequence[Declared], source: SourceSettings) -> list[Declared]:
    known = {tensor.name: tensor for tensor in declared}
    for key, names in (("inputs", source.inputs), ("nchw", source.nchw)):
        for name in names:
            if name not in known:
                raise BadSetting(
                    (key, name) if key == "inputs" else (key,),
                    f"the model has no input '{name}'. {suggest(name, known)}",
                )
    merged = []
    for tensor in declared:
        given = source.inputs.get(tensor.name, Input())
        shape = tensor.shape
        if shape is not None:
            shape = tuple(None if isinstance(axis, str) and ANONYMOUS.fullmatch(axis) else axis for axis in shape)
            if tensor.name in source.nchw:
                if len(shape) != 4:
                    raise BadSetting(("nchw",), f"'{tensor.name}' has {len(shape)} axes, so it is not NHWC. Remove it.")
                shape = (shape[0], shape[3], shape[1], shape[2])
            if given.shape is not None and len(given.shape) != len(shape):
                problem = (
                    f"the model's '{tensor.name}' has {len(shape)} axes, not {len(given.shape)}. Correct the shape."
                )
                raise BadSetting(("inputs", tensor.name, "shape"), problem)
            if given.dtype and tensor.dtype and given.dtype != tensor.dtype:
                problem = f"the model's '{tensor.name}' is {tensor.dtype}. Correct or remove this."
                raise BadSetting(("inputs", tensor.name, "dtype"), problem)
        merged.append(Declared(tensor.name, given.dtype or tensor.dtype, shape if given.shape is None else given.shape))
    return merged


def _dtype(tensor: Declared, seen: Seen) -> str:
    stored = seen.dtypes[tensor.name]
    if tensor.dtype and tensor.dtype != stored:
        scaled = " Check that it needs no scaling." if stored == "uint8" and tensor.dtype.startswith("float") else ""
        warn(f"The data for '{tensor.name}' is {stored}, and is converted to the model's {tensor.dtype}.{scaled}")
    return tensor.dtype or stored


def _name_axes(
    wanted: list[Declared], seen: Seen, source: SourceSettings
) -> tuple[list[tuple[int | str, ...]], str | None, int | None]:
    """Give every axis a size or a name. Return the shapes, and the batch axis or the fixed batch size."""
    shapes: list[list[Axis]] = []
    for index, tensor in enumerate(wanted):
        ranks = {len(combination[index]) for combination in seen.shapes}
        if len(ranks) > 1:
            raise BadSetting(
                ("data",), f"'{tensor.name}' has {min(ranks)} axes in one feed and {max(ranks)} in another."
            )
        shapes.append(list(tensor.shape) if tensor.shape is not None else [None] * ranks.pop())
    batch = _find_batch(wanted, shapes, seen, source)
    # Unnamed axes whose sizes change together in the data are one axis.
    names = {
        seen.sizes(i, a): axis
        for i, s in enumerate(shapes)
        for a, axis in enumerate(s)
        if isinstance(axis, str) and axis != batch
    }
    for index, (tensor, shape) in enumerate(zip(wanted, shapes, strict=True)):
        for axis in [axis for axis, size in enumerate(shape) if size is None]:
            sizes, own_name = seen.sizes(index, axis), f"{tensor.name}_{axis}"
            if len(set(sizes)) > 1:
                shared = names.setdefault(sizes, own_name)
                shape[axis] = own_name if shared in shape else shared  # square images say nothing of the next one
            else:
                shape[axis] = sizes[0] if tensor.shape is None else own_name
    named = [tuple(axis for axis in shape if axis is not None) for shape in shapes]
    leading = {shape[0] for shape in named if shape}
    fixed = leading.pop() if batch is None and len(leading) == 1 else None
    is_batch = isinstance(fixed, int) and (
        any(len(shape) > 1 for shape in named)
        or any(shape and seen.sizes(i, 0) != (fixed,) for i, shape in enumerate(named))
    )
    return named, batch, fixed if is_batch and isinstance(fixed, int) else None


def _find_batch(wanted: list[Declared], shapes: list[list[Axis]], seen: Seen, source: SourceSettings) -> str | None:
    """Find the batch axis, and write its name into the shapes that have it."""
    called = next((a for shape in shapes for a in shape if isinstance(a, str) and BATCH in a.lower()), None)
    stated = {name for name, given in source.inputs.items() if given.shape is not None}
    leading = [i for i, shape in enumerate(shapes) if shape and not isinstance(shape[0], int)]
    if called:
        index = next(i for i, shape in enumerate(shapes) if called in shape)
        sizes = seen.sizes(index, shapes[index].index(called))
        leading = [i for i in leading if shapes[i][0] is None and called not in shapes[i] and seen.sizes(i, 0) == sizes]
    else:
        names = {shapes[i][0] for i in leading} - {None}
        one_length = len({seen.sizes(i, 0) for i in leading}) == 1
        if not one_length or len(names) > 1 or any(wanted[i].name in stated for i in leading):
            return None
        called = str(names.pop()) if names else BATCH
        if NOT_A_BATCH.search(called):
            return None
    for index in leading:
        shapes[index][0] = called
    # A recurrent state has the batch on a later axis.
    rows = next(seen.sizes(i, shape.index(called)) for i, shape in enumerate(shapes) if called in shape)
    for index, shape in enumerate(shapes):
        fitting = [axis for axis, size in enumerate(shape) if size is None and seen.sizes(index, axis) == rows]
        if wanted[index].shape is not None and called not in shape and len(fitting) == 1:
            shape[fitting[0]] = called
    return called


def _ranges(interface: Interface, seen: Seen) -> dict[str, Range]:
    counts: dict[str, Counter[int]] = {}
    for shapes, count in seen.shapes.items():
        point: dict[str, int] = {}
        for tensor, shape in zip(interface.inputs, shapes, strict=True):
            for position, (axis, size) in enumerate(zip(tensor.shape, shape, strict=True)):
                cut = position == interface.batch_axis(tensor) and interface.fixed_batch
                expected = point.setdefault(str(axis), size) if isinstance(axis, str) or cut else axis
                if size != expected:
                    raise BadSetting(
                        ("data",),
                        f"'{tensor.name}' in {seen.origins[shapes]} has shape {list(shape)}, where {tensor} needs "
                        f"{expected} on axis {position}. Correct the data, or the shape under `inputs`.",
                    )
                if not size and (cut or axis == interface.batch):
                    raise BadSetting(
                        ("data",),
                        f"'{tensor.name}' in {seen.origins[shapes]} is empty, with shape {list(shape)}. Remove it.",
                    )
                if isinstance(axis, str):
                    counts.setdefault(axis, Counter())[size] += count
    for axis in (axis for axis, sizes in counts.items() if not max(sizes)):
        raise BadSetting(("data",), f"the axis '{axis}' is empty in every sample. Add a sample in which it is not.")
    return {
        axis: Range(1, (1,), min(max(sizes), DEFAULT_MAX_BATCH))
        if axis == interface.batch
        else Range(min(sizes), (max(sizes, key=lambda size: (sizes[size], size)),), max(sizes))
        for axis, sizes in counts.items()
    }


def _values(inputs: Sequence[Tensor], seen: Seen, settings: dict[str, Input]) -> dict[str, Bounds]:
    found = {}
    for tensor in inputs:
        given = settings.get(tensor.name, Input()).values
        static = all(isinstance(axis, int) for axis in tensor.shape)
        values = seen.values.get(tensor.name) if static else None
        if values:
            columns = list(zip(*values, strict=False))
            found[tensor.name] = Bounds(tuple(map(min, columns)), values.most_common(1)[0][0], tuple(map(max, columns)))
        if given:
            if not values or len(given.min) != len(found[tensor.name].min):
                problem = f"{tensor} is not a short integer input with {len(given.min)} values. Correct or remove this."
                raise BadSetting(("inputs", tensor.name, "values"), problem)
            usual = tuple(np.clip(found[tensor.name].opt, given.min, given.max).tolist())
            found[tensor.name] = Bounds(given.min, given.opt or usual, given.max)
    return found
