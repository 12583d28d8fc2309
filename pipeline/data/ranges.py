"""From `dims` and the data to the range of each axis, the optimization profiles and the shapes that are tested."""

import itertools
import math
from collections.abc import Mapping

from pipeline.config.dims import Dim, overridden
from pipeline.data.interface import BATCH, Interface
from pipeline.errors import BadSetting, suggest
from pipeline.runtime.manifest import Bounds, Profile, Range

MAX_OPT_POINTS = 16
Ranges = dict[str, Range]
Point = dict[str, int]


def resolve(interface: Interface, *layers: Mapping[str, Dim]) -> Ranges:
    """Lay the model's `dims`, and then an engine's, over the ranges in the data."""
    dims: dict[str, Dim] = {}
    for layer in layers:
        named = {_axis(interface, name): dim for name, dim in layer.items()}
        try:
            dims = overridden(dims, named)
        except ValueError:
            raise BadSetting(("dims",), "these contradict the model's dims. Give min, opt and max in full.") from None
    ranges = {name: complete(name, dims.get(name, Dim()), default) for name, default in interface.ranges.items()}
    if (count := math.prod(len(sizes.opt) for sizes in ranges.values())) > MAX_OPT_POINTS:
        raise BadSetting(
            ("dims",), f"the opt lists cross to {count} profiles, and the limit is {MAX_OPT_POINTS}. Shorten them."
        )
    return ranges


def _axis(interface: Interface, name: str) -> str:
    if name in interface.ranges:
        return name
    if name == BATCH and interface.batch:
        return interface.batch
    choices = f"{suggest(name, interface.ranges)} " if interface.ranges else ""
    raise BadSetting(
        ("dims", name),
        f"the model has no dynamic axis '{name}': it takes {'; '.join(map(str, interface.inputs))}. "
        f"{choices}To make an axis dynamic, name it in the shape under `inputs`.",
    )


def complete(name: str, dim: Dim, default: Range) -> Range:
    """Fill what `dim` leaves open from the default, bending the default to fit what is given."""
    step = dim.step or 1
    given = [size for size in (dim.min, *dim.opt, dim.max) if size]
    anchor = given[0] if given else 0  # sizes lie a whole number of steps from this one
    if any((size - anchor) % step for size in given):
        raise BadSetting(("dims", name), f"{given} do not lie whole steps of {step} apart. Change them or `step`.")
    low = min([default.min, *given])
    low = dim.min or low + (anchor - low) % step
    high = max([default.max, low, *given])
    high = dim.max or high + (anchor - high) % step
    whole = Range(low, (), high, step)
    return Range(low, tuple(sorted(set(dim.opt or map(whole.nearest, default.opt)))), high, step)


def opt_points(ranges: Ranges) -> list[Point]:
    return [dict(zip(ranges, sizes, strict=True)) for sizes in itertools.product(*(r.opt for r in ranges.values()))]


def checked_points(ranges: Ranges) -> list[tuple[str, Point]]:
    """Return the min, every opt, the max and one shape between, each once."""
    points = [
        ("min", {name: sizes.min for name, sizes in ranges.items()}),
        *(("opt", point) for point in opt_points(ranges)),
        ("max", {name: sizes.max for name, sizes in ranges.items()}),
        ("between", {name: _between(sizes) for name, sizes in ranges.items()}),
    ]
    return [(role, point) for index, (role, point) in enumerate(points) if all(point != p for _, p in points[:index])]


def _between(sizes: Range) -> int:
    """Return a size near the middle that is not tuned. An odd one finds more, so it is preferred."""
    middle = sizes.nearest((sizes.min + sizes.max) // 2)
    reach = len(sizes.opt) + 1
    near = [middle + steps * sizes.step for steps in range(-reach, reach + 1)]
    untuned = [size for size in near if sizes.min < size < sizes.max and size not in sizes.opt]
    return min(untuned, key=lambda size: (size % 2 == 0, abs(size - middle)), default=middle)


def profiles(interface: Interface, ranges: Ranges, values: Mapping[str, Bounds]) -> tuple[Profile, ...]:
    """Return an exact profile for each opt point, and last one for the whole range.

    `values` holds the range of each input that sets a shape.
    """

    def profile(low: Point, opt: Point, high: Point, values: Mapping[str, Bounds]) -> Profile:
        return Profile({t.name: Bounds(t.at(low), t.at(opt), t.at(high)) for t in interface.inputs}, dict(values))

    points = opt_points(ranges)
    tuned_values = {name: Bounds(bounds.opt, bounds.opt, bounds.opt) for name, bounds in values.items()}
    exact = [profile(point, point, point, tuned_values) for point in points]
    low, high = ({name: getattr(sizes, end) for name, sizes in ranges.items()} for end in ("min", "max"))
    whole = profile(low, points[-1], high, values)
    return tuple(exact if whole in exact else [*exact, whole])
