"""Seeded random inputs, for a model that has no `data`."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pipeline.config.dims import Dim
from pipeline.data.feeds import Feed
from pipeline.data.interface import BATCH, Declared, Interface
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Array, Shape, related

_ORIGIN = "the random inputs"
_ROWS = 32


def shapes(inputs: Sequence[Declared], dims: Mapping[str, Dim]) -> Iterator[Feed]:
    """Yield one feed that has the inputs' shapes and takes no memory."""
    arrays, leading = {}, {tensor.shape[0] for tensor in inputs if tensor.shape} - {None}
    for tensor in inputs:
        if tensor.shape is None:
            raise BadSetting(("inputs", tensor.name), "with no `data`, this input needs a shape. Add one, or `data`.")
        shape = []
        for position, axis in enumerate(tensor.shape):
            dim = dims.get(str(axis or f"{tensor.name}_{position}"), Dim())
            size = (*dim.opt, dim.max or _ROWS)[0] or dim.max or 1
            shape.append(axis if isinstance(axis, int) else _ROWS if axis in leading or not position else size)
        arrays[tensor.name] = np.broadcast_to(np.zeros((), tensor.dtype or "float32"), shape)
    yield Feed(_ORIGIN, arrays)


def check(interface: Interface, dims: Mapping[str, Dim]) -> None:
    """Refuse to guess the range of any axis but the batch."""
    for axis in interface.ranges:
        dim = dims.get(axis, Dim())
        if axis != interface.batch and not (dim.opt or dim.max or dim.equals):
            raise BadSetting(
                ("dims", axis),
                f"with no `data`, nothing gives the sizes of this axis of {'; '.join(map(str, interface.inputs))}. "
                f"Add `data`, or `{axis}: {{min: …, opt: …, max: …}}` under `dims`.",
            )


def read(interface: Interface) -> Iterator[Feed]:
    generator = np.random.default_rng(0)
    sizes = {
        axis: r.max if axis in (interface.batch, BATCH) else r.opt[0] or r.max for axis, r in interface.ranges.items()
    }
    sizes = related(interface.ranges, sizes)
    arrays = {t.name: random(generator, t.at(sizes), np.dtype(t.dtype).name) for t in interface.inputs}
    for name, bounds in interface.values.items():
        if any(bounds.max):
            arrays[name] = np.reshape(bounds.opt, arrays[name].shape)
    yield Feed(_ORIGIN, arrays)


def random(generator: np.random.Generator, shape: Shape, dtype: str) -> Array:
    if dtype.startswith("float"):
        return np.asarray(generator.standard_normal(shape, np.float32), dtype)
    # Other integers are usually indices or masks, for which only 0 and 1 are sure to be valid.
    return np.asarray(generator.integers(0, 256 if dtype == "uint8" else 2, shape), dtype)
