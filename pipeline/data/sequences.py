"""Run a model that has `state` over its feeds in order, with its outputs fed back.

A feed that holds the state starts a sequence, and one without it is the next step. The first may leave it to zeros.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.config.model import SourceSettings
from pipeline.data import batches, store, synthetic
from pipeline.data.align import align, cast
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.interface import Declared, Interface
from pipeline.data.ranges import Ranges
from pipeline.errors import BadSetting, suggest
from pipeline.runtime.manifest import Arrays, related

_LEAST_STEPS = 32
# Calibration and repair need whole feeds, which with a KV cache are large. So only a few steps become samples.
_SAMPLES, _SAMPLE_EVERY = 8, 7


def check_names(interface: Interface) -> None:
    inputs, outputs = ({t.name: t for t in side} for side in (interface.inputs, interface.outputs))
    for name, output in interface.state.items():
        for side, own, known in (("input", name, inputs), ("output", output, outputs)):
            if own not in known:
                raise BadSetting(("state", name), f"the model has no {side} '{own}'. {suggest(own, known)}")
        if (inputs[name].dtype, len(inputs[name].shape)) != (outputs[output].dtype, len(outputs[output].shape)):
            problem = f"'{output}' is {outputs[output].dtype} with {len(outputs[output].shape)} axes"
            raise BadSetting(("state", name), f"{problem}, so it cannot be fed to {inputs[name]}. Name another output.")


def starts(data: Dataset, state: Mapping[str, str], declared: Sequence[Declared], settings: SourceSettings) -> Dataset:
    """Return the feeds that start a sequence. Those of a task all have one shape, so the first will do."""
    shapes = {t.name: t.shape for t in declared} | {name: i.shape for name, i in settings.inputs.items() if i.shape}
    dtypes = {t.name: t.dtype for t in declared} | {name: i.dtype for name, i in settings.inputs.items() if i.dtype}

    def read() -> Iterator[Feed]:
        for number, feed in enumerate(itertools.islice(data.feeds(), 1 if data.task else None)):
            if not number or not state.keys().isdisjoint(feed.arrays):
                yield _with_zeros(feed, state, shapes, dtypes)

    return replace(data, reader=read)


def _with_zeros(
    feed: Feed,
    state: Mapping[str, str],
    shapes: Mapping[str, Sequence[object] | None],
    dtypes: Mapping[str, str | None],
) -> Feed:
    sizes: dict[object, int] = {}
    for name, array in feed.arrays.items():
        sizes |= {a: n for a, n in zip(shapes.get(name) or (), array.shape, strict=False) if isinstance(a, str)}
    zeros = {}
    for name in state.keys() - feed.arrays.keys():
        if (shape := shapes.get(name)) is None or not all(isinstance(axis, int) or axis in sizes for axis in shape):
            problem = f"{feed.origin} lacks the state '{name}', and its size does not follow from the other inputs."
            raise BadSetting(("state", name), f"{problem} Put it in that feed, or give its shape under `inputs`.")
        zeros[name] = np.zeros([a if isinstance(a, int) else sizes[a] for a in shape], dtypes.get(name) or "float32")
    return Feed(feed.origin, {**feed.arrays, **zeros})


def record(
    run: Callable[[Arrays], Arrays],
    to_engine: Callable[[Arrays], Arrays],
    data: Dataset,
    interface: Interface,
    ranges: Ranges,
    folder: Path,
) -> tuple[int, Dataset]:
    """Write each step. Return their number, and some of them as samples with their real state."""
    samples: list[Feed] = []
    before: Arrays = {}
    state: Arrays = {}
    count = 0
    for origin, given in _steps(data, interface):
        is_start = not interface.state.keys().isdisjoint(given)
        if (inputs := _fitted(given, {} if is_start else state, interface, ranges)) is None:
            continue  # its state has outgrown the range
        outputs, fed = run(inputs), to_engine(inputs)
        if len(samples) < _SAMPLES and not count % _SAMPLE_EVERY:
            samples.append(Feed(origin, inputs))
        # Only what has changed is stored, and of the outputs, the state only if there is nothing else.
        new = {name: fed[name] for name in given if is_start or not np.array_equal(fed[name], before[name])}
        visible = {name: array for name, array in outputs.items() if name not in interface.state.values()}
        store.write_step(folder, count, new, visible or outputs)
        before, state, count = fed, {name: outputs[output] for name, output in interface.state.items()}, count + 1
    return count, replace(data, reader=lambda: iter(samples))


def _steps(data: Dataset, interface: Interface) -> Iterator[tuple[str, Arrays]]:
    """Yield the feeds, and if those make no long sequence, the first ones again as further steps."""
    shapes, dtypes = {t.name: t.shape for t in interface.inputs}, {t.name: t.dtype for t in interface.inputs}
    first: list[tuple[str, Arrays]] = []
    length = longest = 0
    most = None if "state" in data.task else data.settings.max_samples  # such a task counts whole sequences itself
    for feed in itertools.islice(synthetic.read(interface) if interface.random else data.feeds(), most):
        is_start = not length or not interface.state.keys().isdisjoint(feed.arrays)
        feed = _with_zeros(feed, interface.state, shapes, dtypes) if is_start else feed
        wanted = [t for t in interface.inputs if is_start or t.name not in interface.state]
        found = align(feed, wanted, interface.nhwc).inputs
        given = {t.name: cast(np.asarray(found[t.name]), t, feed.origin) for t in wanted}
        yield feed.origin, given
        longest = max(longest, length := 1 if is_start else length + 1)
        if len(first) < _LEAST_STEPS and not data.task:
            first.append((feed.origin, {name: a for name, a in given.items() if name not in interface.state}))
    if longest < _LEAST_STEPS:
        yield from itertools.islice(itertools.cycle(first), _LEAST_STEPS - length)


def _fitted(given: Arrays, state: Arrays, interface: Interface, ranges: Ranges) -> Arrays | None:
    """Bring a feed into the range, with the sizes that the state has. Return None if no size fits."""
    inputs = {**given, **state}
    carried = replace(interface, inputs=tuple(t for t in interface.inputs if t.name in state))
    point = {axis: ranges[axis].nearest(size) for axis, size in batches.point_of(inputs, interface).items()}
    point = related(ranges, point | batches.point_of(state, carried))
    if any(size not in ranges[axis] for axis, size in point.items()):
        return None
    for tensor in carried.inputs:
        if (shape := state[tensor.name].shape) != tensor.at(point):
            problem = f"'{interface.state[tensor.name]}' has the shape {list(shape)}, and is fed to {tensor}."
            raise BadSetting(("state", tensor.name), f"{problem} If it grows, name that axis under `inputs`.")
    return batches.resize(inputs, interface, point)
