"""From `dims` and the data to the range of each axis, the optimization profiles and the shapes that are tested."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pipeline.config.dims import Dim, overridden
from pipeline.data.interface import BATCH, Interface
from pipeline.errors import BadSetting, suggest
from pipeline.runtime.manifest import Bounds, Profile, Range, related, terms

MAX_OPT_POINTS = 16
_MOST_VALUES = 2**31 - 1
RANGE_POINTS = ("min", "opt", "max", "between")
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
    if interface.batch and not ranges[interface.batch].min:
        raise BadSetting(("dims", interface.batch), "a batch holds at least one sample. Raise its `min` to 1.")
    ranges = _with_sums(interface, _thinned(ranges, [axis for axis in ranges if not dims.get(axis, Dim()).opt]))
    if (count := math.prod(len(sizes.opt) for sizes in ranges.values())) > MAX_OPT_POINTS:
        raise BadSetting(
            ("dims",), f"the opt lists cross to {count} profiles, and the limit is {MAX_OPT_POINTS}. Shorten them."
        )
    _check_sizes(interface, ranges)
    return ranges


def _thinned(ranges: Ranges, axes: Sequence[str]) -> Ranges:
    """Drop every other default `opt` size of some axes, until the lists cross to few enough profiles."""
    while math.prod(len(sizes.opt) for sizes in ranges.values()) > MAX_OPT_POINTS:
        axis = max(axes, key=lambda name: len(ranges[name].opt), default=None)
        if axis is None or len(ranges[axis].opt) < 2:
            break
        ranges = ranges | {axis: replace(ranges[axis], opt=ranges[axis].opt[::-2][::-1])}
    return ranges


def _with_sums(interface: Interface, ranges: Ranges) -> Ranges:
    """Give each axis that is a sum the range that its terms reach."""
    sums = {axis: sizes.equals for axis, sizes in ranges.items() if sizes.equals}
    for axis, text in sums.items():
        for term in filter(None, (term for _, term in terms(text))):
            if term in sums or term not in ranges:
                others = [name for name in ranges if name not in sums]
                problem = (
                    f"'{term}' is no dynamic axis with sizes of its own, in {'; '.join(map(str, interface.inputs))}."
                )
                raise BadSetting(("dims", axis), f"{problem} {suggest(term, others)}")
    low, high = (related(ranges, _end(ranges, end)) for end in ("min", "max"))
    tuned = related(ranges, {axis: sizes.opt[-1] for axis, sizes in ranges.items()})
    for axis in (axis for axis in sums if low[axis] < 0):
        raise BadSetting(("dims", axis), f"{sums[axis]} can be {low[axis]}. Raise the `min` of its terms.")
    return ranges | {axis: Range(low[axis], (tuned[axis],), high[axis], equals=text) for axis, text in sums.items()}


def _check_sizes(interface: Interface, ranges: Ranges) -> None:
    """The largest shape is run, on the source model too, so its inputs must at least fit in memory."""
    for tensor in interface.inputs:
        shape, axes = tensor.at(_end(ranges, "max")), [axis for axis in tensor.shape if isinstance(axis, str)]
        if axes and math.prod(shape) > _MOST_VALUES:
            axis = max(axes, key=lambda name: ranges[name].max / interface.ranges[name].max)
            problem = (
                f"at the max, '{tensor.name}' is {list(shape)}, which is more than the {_MOST_VALUES:,} values that"
            )
            raise BadSetting(
                ("dims", axis),
                f"{problem} TensorRT's kernels can index. Lower the `max` to the largest size that you serve.",
            )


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
    given = dim.given
    if equals := dim.equals or default.equals:
        if given:
            raise BadSetting(("dims", name), f"it equals {equals}, which sets its sizes. Give those of its terms.")
        return replace(default, equals=equals)
    anchor = given[0] if given else 0  # sizes lie a whole number of steps from this one
    if any((size - anchor) % step for size in given):
        raise BadSetting(("dims", name), f"{given} do not lie whole steps of {step} apart. Change them or `step`.")
    low = min([default.min, *given])
    low = low + (anchor - low) % step if dim.min is None else dim.min
    high = max([default.max, low, *given])
    high = high + (anchor - high) % step if dim.max is None else dim.max
    whole = Range(low, (), high, step)
    return Range(low, tuple(sorted(set(dim.opt or map(whole.nearest, default.opt)))), high, step)


def stated_profiles(interface: Interface, ranges: Ranges, stated: Sequence[Mapping[str, Dim]]) -> list[Ranges]:
    """Return the ranges of each profile in `build.profiles`. What one leaves open is as in the whole range."""
    found = []
    for number, dims in enumerate(stated):
        own = {axis: replace(sizes, opt=sizes.opt[-1:]) for axis, sizes in ranges.items()}
        for name, dim in dims.items():
            key = ("build", "profiles", str(number), name)
            try:
                whole = ranges[axis := _axis(interface, name)]
            except BadSetting as error:
                raise BadSetting(key, error.problem) from None
            if outside := [size for size in dim.given if size not in whole]:
                raise BadSetting(key, f"{outside[0]} is outside the engine's range, {whole}. Widen `dims`.")
            if len(dim.opt) > 1 or dim.step:
                raise BadSetting(
                    key, "a profile has one opt and no step of its own. Add a profile, or set it in `dims`."
                )
            sizes = replace(whole, **dim.model_dump(include={"min", "max"}, exclude_none=True))
            own[axis] = replace(sizes, opt=dim.opt or (sizes.nearest(whole.opt[-1]),))
        found.append(_with_sums(interface, own))
    return found


def opt_points(ranges: Ranges, stated: Sequence[Ranges] = ()) -> list[Point]:
    """Return the tuned shapes: of the stated profiles, or else of the crossed `opt` lists."""
    return [
        related(part, dict(zip(part, sizes, strict=True)))
        for part in stated or [ranges]
        for sizes in itertools.product(*(r.opt for r in part.values()))
    ]


def _end(ranges: Ranges, end: str) -> Point:
    return {name: getattr(sizes, end) for name, sizes in ranges.items()}


def checked_points(ranges: Ranges, stated: Sequence[Ranges] = ()) -> list[tuple[str, Point]]:
    """Return the min, every opt, the max and one shape between, of the range and of each stated profile, each once."""
    points = [
        point
        for part in (ranges, *stated)
        for point in (
            ("min", _end(part, "min")),
            *(("opt", point) for point in opt_points(part)),
            ("max", _end(part, "max")),
            ("between", related(part, {name: between(sizes) for name, sizes in part.items()})),
        )
    ]
    return [(role, point) for index, (role, point) in enumerate(points) if all(point != p for _, p in points[:index])]


def between(sizes: Range) -> int:
    """Return a size near the middle that is not tuned. An odd one finds more, so it is preferred."""
    middle = sizes.nearest((sizes.min + sizes.max) // 2)
    reach = len(sizes.opt) + 1
    near = [middle + steps * sizes.step for steps in range(-reach, reach + 1)]
    untuned = [size for size in near if sizes.min < size < sizes.max and size not in sizes.opt]
    return min(untuned, key=lambda size: (size % 2 == 0, abs(size - middle)), default=middle)


def profiles(
    interface: Interface, ranges: Ranges, values: Mapping[str, Bounds], stated: Sequence[Ranges] = ()
) -> tuple[Profile, ...]:
    """Return the stated profiles, or else an exact one for each opt point; and last one for the whole range.

    `values` holds the range of each input that sets a shape.
    """

    def profile(low: Point, opt: Point, high: Point, values: Mapping[str, Bounds]) -> Profile:
        return Profile({t.name: Bounds(t.at(low), t.at(opt), t.at(high)) for t in interface.inputs}, dict(values))

    points = opt_points(ranges)
    tuned_values = {name: Bounds(bounds.opt, bounds.opt, bounds.opt) for name, bounds in values.items()}
    first = [profile(_end(part, "min"), opt_points(part)[0], _end(part, "max"), values) for part in stated]
    first = first or [profile(point, point, point, tuned_values) for point in points]
    low, high = _end(ranges, "min"), _end(ranges, "max")
    whole = profile(low, points[-1], high, values)
    covered = whole in first or (stated and (_end(stated[-1], "min"), _end(stated[-1], "max")) == (low, high))
    return tuple(first if covered else [*first, whole])
