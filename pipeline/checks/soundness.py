"""Look for inputs, other than the samples, on which an exported graph differs from the source model.

An exporter notes its doubts in the model's `meta`: `guards`, the conditions on sizes that it has assumed, of which
most are harmless; and `traced`, where it may have lost what no sample shows.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.data import batches, guards
from pipeline.data.difference import difference
from pipeline.data.guards import Condition, Guard
from pipeline.data.interface import Interface
from pipeline.data.probing import Run
from pipeline.data.ranges import Point
from pipeline.errors import PipelineError
from pipeline.graph import cpu
from pipeline.runtime.manifest import Array, Arrays, related
from pipeline.user import modules

_LIMIT = 1e-3  # far above float32's rounding
_STRESSED_LIMIT = 1e-2  # unusual inputs can amplify that rounding
_TRIES = 8  # sizes for one guard, as the model may not take the first
_MOST_VALUES = 2**22  # in a feed that is made up, unless the example is near that already
_CHOICES = frozenset(("NonMaxSuppression", "TopK", "ArgMax", "ArgMin"))  # made-up inputs give ties
_LIBRARIES = frozenset(("torch", "numpy"))


def check(graph: ir.Model, path: Path, source: Run, example: Arrays, interface: Interface) -> list[Guard]:
    """Refuse a graph that is wrong whatever its range. Return the guards that a range must meet."""
    probe = _Probe(path, source, example, interface)
    for value in graph.graph.inputs:
        if not value.uses() and not value.is_graph_output():
            probe.refuse_if_read(str(value.name))
    with contextlib.suppress(cpu.CannotRun):  # only a GPU can check such a graph
        if graph.meta.get("traced") and _CHOICES.isdisjoint(node.op_type for node in graph.graph.all_nodes()):
            probe.stress()
        found = [guard for condition in graph.meta.get("guards", ()) if (guard := probe.binding(condition))]
        is_pytorchs = "guards" in graph.meta or graph.meta.get("traced")
        return found + (probe.frozen_sizes(bool(graph.meta.get("branches"))) if is_pytorchs else [])
    return []


class _Probe:
    def __init__(self, path: Path, source: Run, example: Arrays, interface: Interface) -> None:
        self._path, self._source, self._example, self._interface = path, source, example, interface
        # The exporter saw no axis of size 1.
        sizes = batches.point_of(example, interface)
        self._point = related(interface.ranges, {axis: max(size, 2) for axis, size in sizes.items()})
        self._results: dict[str, bool | None] = {}
        self._paths: dict[str, list[tuple[str, int, int]]] = {}

    @functools.cached_property
    def _graph(self) -> cpu.Runner:
        return cpu.faithful_runner(self._path)

    def _wanted(self, feed: Arrays) -> Arrays | None:
        """None stands for a feed that the model does not take."""
        try:
            outputs = self._source(feed)
        except Exception:
            return None
        return None if any(np.isnan(array.astype(np.float64)).any() for array in outputs.values()) else outputs

    def _fault(self, feed: Arrays, wanted: Arrays, limit: float = _LIMIT) -> str | None:
        run = self._graph
        try:
            return difference(run(feed), wanted, limit)
        except cpu.CannotRun as error:
            return f"the graph fails: {error}"

    def refuse_if_read(self, name: str) -> None:
        array, usual = self._example[name], self._wanted(self._example)
        for other in [~array] if array.dtype == bool else [array + 1, array - 1]:
            changed = self._wanted({**self._example, name: np.asarray(other, array.dtype)})
            if usual and changed and difference(changed, usual, _LIMIT):
                raise PipelineError(
                    f"The model reads '{name}' in Python, so the export has one sample's value built in as a constant, "
                    "and an engine would ignore that input. Use it only in the framework's own operations."
                )

    def stress(self) -> None:
        for name, array in self._example.items():
            for kind, values in _unusual(array) if name not in self._interface.values or array.ndim else ():
                feed = {**self._example, name: np.asarray(values, array.dtype)}
                if (wanted := self._wanted(feed)) and (fault := self._fault(feed, wanted, _STRESSED_LIMIT)):
                    raise PipelineError(
                        f"The TorchScript exporter has lost a part of the model: where '{name}' holds {kind}, {fault}."
                        "\nIt can lose in-place writes, sums of repeated indices and branches on data. Write those "
                        "with operations that return new tensors, such as scatter_add and torch.where."
                    )

    def _at(self, point: Point) -> Arrays:
        return batches.resize(self._example, self._interface, point)

    def _is_right_at(self, point: Point) -> bool | None:
        if (key := str(point)) not in self._results:
            wanted = self._wanted(feed := self._at(point))
            self._results[key] = None if wanted is None else not self._fault(feed, wanted)
        return self._results[key]

    def _near(self, axis: str, numbers: list[int]) -> list[Point]:
        """Return points that differ from the example's in one axis, the nearest first."""
        size = self._point[axis]
        sizes = {size + step for step in range(-32, 33)} | {size * 2, size // 2, size * 3, size * 4}
        sizes |= {other + step for other in (*numbers, *self._point.values()) for step in (-1, 0, 1, other)}
        ordered = sorted((n for n in sizes if n > 1 and n != size), key=lambda n: (abs(n - size), n))
        return [related(self._interface.ranges, self._point | {axis: n}) for n in ordered]

    def _free_axes(self) -> list[str]:
        return [axis for axis, sizes in self._interface.ranges.items() if not sizes.equals]

    def _is_small(self, point: Point) -> bool:
        values = [sum(math.prod(t.at(p)) for t in self._interface.inputs) for p in (point, self._point)]
        # Attention grows with the square of a length.
        is_short = all(size <= max(4 * self._point[axis], 1100) for axis, size in point.items())
        return is_short and values[0] <= max(4 * values[1], _MOST_VALUES)

    def binding(self, condition: Condition) -> Guard | None:
        """Return the guard, if the graph is indeed wrong where its condition fails."""
        numbers = [int(abs(part)) for part in guards.parts(condition) if not isinstance(part, str)]
        untried = None
        for axis in self._free_axes():
            beyond = [point for point in self._near(axis, numbers) if not guards.holds(condition, point)]
            small = list(filter(self._is_small, beyond))
            # A model may take only multiples of some size, and the two sides of a branch may meet at its edge.
            whole = [point for point in small if not point[axis] % self._point[axis]]
            tried = ((point, self._is_right_at(point)) for point in (*small[:1], *whole[:1], *small[1:_TRIES]))
            taken = list(itertools.islice((pair for pair in tried if pair[1] is not None), 2))
            wrong = next((point for point, is_right in taken if not is_right), None)
            if taken and not wrong and self._path_at(taken[0][0]) != self._path_at(self._point):
                wrong = self._wrong_on_that_side(condition, axis, small)
            if wrong:
                return Guard(condition, self._cause(wrong))
            untried = untried or (None if small else next(iter(beyond), None))
        is_a_threshold = condition[0].endswith("Than") and not any(isinstance(term, list) for term in condition)
        if untried and is_a_threshold and max(numbers) < _MOST_VALUES:
            return Guard(condition, "the model branches on a size there, and the export keeps one side")
        return None

    def _wrong_on_that_side(self, condition: Condition, axis: str, beyond: list[Point]) -> Point | None:
        """The side that was not traced may branch again, on any axis."""
        first = beyond[0]
        sizes = first[axis] - 1, first[axis] + 1, first[axis] * 2, 2, 3
        across = (first | {other: n} for other in self._free_axes() if other != axis for n in sizes if n > 1)
        others = [related(self._interface.ranges, point) for point in across]
        points = (*beyond[: 2 * _TRIES], *beyond[-2:], *filter(self._is_small, others))
        return next((p for p in points if not guards.holds(condition, p) and self._is_right_at(p) is False), None)

    def frozen_sizes(self, has_branches: bool) -> list[Guard]:
        """Try each axis alone, and exclude what is wrong: no guard tells of a size of 1, nor of a tracer's branches."""
        found = []
        for axis in self._free_axes():
            size, own = self._point[axis], self._interface.ranges[axis]
            sizes = {size - 1, size + 1, size // 2, size * 2, own.min, own.max} if has_branches else set()
            for other in sorted((sizes | ({1} if len(self._point) > 1 else set())) - {0, size}):
                point = related(self._interface.ranges, self._point | {axis: other})
                if self._is_small(point) and self._is_right_at(point) is False:
                    found.append(Guard(["Unequality", axis, other], self._cause(point)))
        return found

    def _path_at(self, point: Point) -> list[tuple[str, int, int]]:
        if (key := str(point)) not in self._paths:
            self._paths[key] = _instructions(functools.partial(self._wanted, self._at(point)))
        return self._paths[key]

    def _cause(self, point: Point) -> str:
        usual, other = self._path_at(self._point), self._path_at(point)
        same = list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(usual, other, strict=False)))
        if usual == other or not same:
            return "the graph has a size built in, as from a cached tensor or from adaptive max pooling"
        (file, line, _), _ = same[-1]
        return f"the model branches on a size at {Path(file).name}:{line}, and the export keeps one side"


def _unusual(array: Array) -> Iterator[tuple[str, Any]]:
    if array.dtype.kind == "f":
        yield "larger values", array * 10
    elif array.dtype == bool:
        yield "other values", ~array
    elif array.size > 1:
        yield "repeated values", np.full_like(array, array.flat[0])
        yield "smaller values", np.where(np.arange(array.size).reshape(array.shape) % 2, (array + 1) // 2, array)


def _instructions(call: Callable[[], object]) -> list[tuple[str, int, int]]:
    """Return the file, the line and the place of each instruction that the model's own Python code runs."""
    ran: list[tuple[str, int, int]] = []

    def follow(frame: FrameType, event: str, _: object) -> Any:
        if event == "call":
            file = Path(frame.f_code.co_filename)
            if not _LIBRARIES.isdisjoint(file.parts) or file.is_relative_to(modules.PIPELINE):
                return None
            frame.f_trace_opcodes = True
        else:
            ran.append((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti))
        return follow

    call()  # so that what is done only once, or after another size, does not count
    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before the trace starts
    sys.settrace(follow)
    try:
        call()
    finally:
        sys.settrace(before)
    return ran
