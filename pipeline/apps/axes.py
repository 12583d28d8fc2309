"""Name the axes that change among a module's recorded calls, and give them their ranges."""

from __future__ import annotations

from collections.abc import Collection

from pipeline.apps.recording import Calls
from pipeline.data.interface import BATCH, Declared
from pipeline.runtime.manifest import Range

SEQUENCE = "sequence"
_MOST_EXACT, _SHORTEST_TUNED = 4, 16
Sizes = tuple[int, ...]  # of one axis, in each of the calls' shapes


def of(calls: Calls, stated: Collection[str]) -> tuple[list[Declared], dict[str, Range]]:
    """Axes that change together are one. One that never changes is fixed, unless it is among the `stated`."""
    by_input = [list(zip(*shapes, strict=True)) for shapes in zip(*calls.shapes, strict=True)]
    leading = {axes[0] for axes in by_input if axes}
    of_tokens = [
        axes[1] for name, axes in zip(calls.inputs, by_input, strict=True) if name.endswith("input_ids") and axes[1:]
    ]
    names: dict[Sizes, str] = {}
    inputs, found = [], dict[str, Sizes]()
    for name, axes in zip(calls.inputs, by_input, strict=True):
        shape: list[int | str] = []
        for place, sizes in enumerate(axes):
            axis = f"{name}_{place}"
            if not place and len(leading) == 1:
                axis = BATCH
            elif place == 1 and sizes in of_tokens[:1]:
                axis = SEQUENCE
            varies = len(set(sizes)) > 1
            axis = names.setdefault(sizes, axis) if varies and axis != BATCH else axis
            shape.append(axis if varies or axis in stated else sizes[0])
            found |= {axis: sizes} if isinstance(shape[-1], str) else {}
        inputs.append(Declared(name, calls.samples[0][name].dtype.name, tuple(shape)))
    ranges: dict[str, Range] = {}
    for axis, sizes in sorted(found.items(), key=lambda pair: min(pair[1])):
        others = {name: found[name] for name, own in ranges.items() if name != BATCH and not own.equals}
        ranges[axis] = _range(sizes, others)
    return inputs, {axis: ranges[axis] for axis in found}


def _range(sizes: Sizes, others: dict[str, Sizes]) -> Range:
    low, high = min(sizes), max(sizes)
    for axis, own in others.items() if len(set(sizes)) > 2 else ():
        if len(gaps := {size - other for size, other in zip(sizes, own, strict=True)}) == 1:  # as a mask and a cache
            return Range(low, (high,), high, equals=f"{axis} + {gaps.pop()}")
    doubling = (_SHORTEST_TUNED << power for power in range(high.bit_length()))
    tuned = set(sizes) if len(set(sizes)) <= _MOST_EXACT else {high, *(n for n in doubling if low <= n < high)}
    return Range(low, tuple(sorted(tuned)), high)
