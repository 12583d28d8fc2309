"""The conditions on input sizes that an exported graph holds under, and the check of a range against them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.ranges import Point, Ranges
from pipeline.errors import ShapeError
from pipeline.files import read_json_object, write_json
from pipeline.runtime.manifest import Array, related

FILE_NAME = "guards.json"
Condition = Any  # a number, the name of an axis, or a list of one of `FUNCTIONS` and its arguments
_AT_ONCE = 2**20
_MOST_POINTS = 2**26


def _over_all(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(function, terms)


FUNCTIONS: dict[str, Callable[..., Any]] = {  # by the names of SymPy and PyTorch
    "Add": _over_all(np.add),
    "Mul": _over_all(np.multiply),
    "Min": _over_all(np.minimum),
    "Max": _over_all(np.maximum),
    "And": _over_all(np.logical_and),
    "Or": _over_all(np.logical_or),
    "Not": np.logical_not,
    "Abs": np.abs,
    "OpaqueUnaryFn_sqrt": np.sqrt,
    "OpaqueUnaryFn_log2": np.log2,
    "RoundToInt": np.round,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), np.power),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.divide),
    **dict.fromkeys(("FloorToInt", "floor"), np.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), np.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), np.trunc),
    **dict.fromkeys(("ToFloat", "Identity"), np.asarray),
}


@dataclass(frozen=True)
class Guard:
    condition: Condition
    cause: str = ""  # what the export has fixed, with its line


def parts(condition: Condition) -> Iterator[str | float]:
    """Yield the axes and the numbers."""
    if isinstance(condition, list):
        yield from itertools.chain.from_iterable(map(parts, condition[1:]))
    else:
        yield condition


def holds(condition: Condition, sizes: Mapping[str, Any]) -> Array:
    if not isinstance(condition, list):
        return np.asarray(sizes[condition] if isinstance(condition, str) else condition, np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[condition[0]](*(holds(term, sizes) for term in condition[1:])))


def save(folder: Path, guards: Sequence[Guard]) -> None:
    if guards:
        write_json(folder / FILE_NAME, {"guards": list(map(asdict, guards))})


def load(folder: Path) -> list[Guard]:
    return [Guard(**record) for record in read_json_object(folder / FILE_NAME).get("guards", ())]


def refuse_range(guards: Sequence[Guard], ranges: Ranges) -> None:
    for guard in guards:
        if point := _first_violation(guard.condition, ranges):
            sizes = ", ".join(f"{axis}={size}" for axis, size in point.items())
            raise ShapeError(
                f"The export does not hold for {sizes}, which is in the range: {guard.cause}.\nCompute both sides "
                "alike, as by padding with a size that may be 0; or set `dims` to sizes that all take one side."
            )


def _first_violation(condition: Condition, ranges: Ranges) -> Point | None:
    """Try every combination of sizes. Where there are too many, try an even spread of them."""
    named = [axis for axis in ranges if axis in set(parts(condition))]
    has_sums = any(ranges[axis].equals for axis in named)
    axes = [axis for axis, sizes in ranges.items() if not sizes.equals] if has_sums else named
    grids = [np.arange(ranges[axis].min, ranges[axis].max + 1, ranges[axis].step) for axis in axes]
    total = np.prod([len(grid) for grid in grids], dtype=object)
    stride = total // _MOST_POINTS * 2 + 1
    for first in range(0, total, _AT_ONCE * stride):
        numbers = np.arange(first, min(first + _AT_ONCE * stride, total), stride)
        places = np.unravel_index(numbers, [len(grid) for grid in grids])
        sizes: dict[str, Any] = {axis: grid[place] for axis, grid, place in zip(axes, grids, places, strict=True)}
        sizes = related(ranges, sizes) if has_sums else sizes
        if (failed := np.flatnonzero(~holds(condition, sizes))).size:
            return {axis: int(np.take(sizes[axis], failed[0])) for axis in named}
    return None
