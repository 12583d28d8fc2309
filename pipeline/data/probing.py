"""Learn about a model's dynamic axes by running it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from pipeline.data import batches, ranges
from pipeline.data.interface import Interface
from pipeline.data.ranges import Point, Ranges
from pipeline.runtime.manifest import Arrays, Range, Shape, related

Run = Callable[[Arrays], Arrays]


def _shapes_at(run: Run, example: Arrays, interface: Interface, point: Point) -> dict[str, Shape] | None:
    """Return the shapes of the outputs, or None where the model fails."""
    try:
        sizes = related(interface.ranges, batches.point_of(example, interface) | point)
        outputs = run(batches.resize(example, interface, sizes))
        return {name: array.shape for name, array in outputs.items()}
    except Exception:
        return None


def with_steps(run: Run, example: Arrays, interface: Interface, given: Ranges) -> Ranges:
    """Give each axis the least step that the model takes, among those that reach all the sizes given."""
    smallest, found = {axis: sizes.min for axis, sizes in given.items()}, dict(given)
    for axis, sizes in given.items():
        span = math.gcd(*(size - sizes.min for size in (*sizes.opt, sizes.max)))
        for step in (n for n in range(1, span + 1) if sizes.step == 1 and not sizes.equals and not span % n):
            stepped = replace(sizes, step=step)
            probes = {sizes.min + step, ranges.between(stepped)}
            if all(_shapes_at(run, example, interface, smallest | {axis: size}) for size in probes):
                found[axis] = stepped
                break
    return found


def with_batches_apart(run: Run, example: Arrays, interface: Interface) -> Interface:
    """Tell apart inputs whose batches are not one, as CLIP's texts and images, where an output pairs them up."""
    if not (batch := interface.batch) or interface.ranges[batch].max < 2:
        return interface
    names = {}
    for tensor in (tensor for tensor in interface.inputs if batch in tensor.shape):
        alone = _renamed(interface, {tensor.name: "alone"})
        one = _shapes_at(run, example, alone, {batch: 2, "alone": 3})
        other = one and _shapes_at(run, example, alone, {batch: 3, "alone": 2})
        if one and other and any({(2, 3), (3, 2)} <= set(zip(one[n], other.get(n, ()), strict=False)) for n in one):
            names[tensor.name] = f"{tensor.name}_{batch}"
    if not names:
        return interface
    rest = [tensor.name for tensor in interface.inputs if batch in tensor.shape and tensor.name not in names]
    names |= dict.fromkeys(rest, f"{rest[0]}_{batch}") if rest else {}
    sizes = {axis: own for axis, own in interface.ranges.items() if axis != batch}
    return replace(
        _renamed(interface, names), batch=None, ranges=dict.fromkeys(names.values(), interface.ranges[batch]) | sizes
    )


def _renamed(interface: Interface, names: dict[str, str]) -> Interface:
    """Give the batch axis of some inputs another name."""
    inputs = (
        replace(t, shape=tuple(names.get(t.name, axis) if axis == interface.batch else axis for axis in t.shape))
        for t in interface.inputs
    )
    return replace(interface, inputs=tuple(inputs))


def with_one_sample_at_a_time(run: Run, example: Arrays, interface: Interface) -> Interface:
    """A model that returns a list with a result for each sample has other outputs at each batch size."""
    alone = _shapes_at(run, example, interface, {str(interface.batch): 1})
    if not alone or len(alone) == len(interface.outputs):
        return interface
    outputs = tuple(tensor for tensor in interface.outputs if tensor.name in alone)
    return replace(interface, outputs=outputs, ranges=interface.ranges | {str(interface.batch): Range(1, (1,), 1)})
