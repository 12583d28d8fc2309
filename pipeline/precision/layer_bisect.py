"""Find the first node at which a converted graph, or its engine, leaves the float32 graph.

It works as `git bisect` does. A tensor that is right clears all that it is made from, and one that is wrong narrows
the search to those. Marking a tensor as an output changes TensorRT's fusions, so only one is marked at a time, and a
probe counts only if the model's own output is still wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.checks import measures
from pipeline.checks.comparator import Comparator, Run
from pipeline.checks.findings import Findings
from pipeline.data.batches import Batch
from pipeline.data.store import OutputFacts
from pipeline.errors import PipelineError
from pipeline.graph import cpu, edit
from pipeline.runtime.manifest import Array, Arrays

Opener = Callable[[ir.Model], AbstractContextManager[Run]]  # runs a graph, which it may use up
_MARK = "bisect/marked"
_MOST_UNSEEN = 12
_BEYOND_ROUNDING, _LEAST_ERROR = 2, 2e-4  # an engine's error, against that of its graph on the CPU


@dataclass
class Probe:
    node: str
    op_type: str
    outcome: str  # right, wrong, hides the fault, or cannot be marked
    error: float | None = None  # None for NaN, an infinity or a wrong shape
    peak: float | None = None  # the largest magnitude in float32


@dataclass
class BisectResult:
    first: Probe | None  # None if only the outputs themselves are wrong, and no node of theirs is in both graphs
    unseen: list[Probe] = field(default_factory=list)  # earlier nodes that could not be cleared
    probes: list[Probe] = field(default_factory=list)

    @property
    def suspects(self) -> list[str]:
        return [probe.node for probe in (*self.unseen, self.first) if probe]


def _marked(model: ir.Model, name: str, alone: bool = False) -> ir.Model:
    copy = model.clone()
    node = copy.graph.node(name)
    mark = edit.cast(node.outputs[0], ir.DataType.FLOAT, _MARK)
    copy.graph.insert_after(node, mark)
    if alone:
        copy.graph.outputs.clear()
    copy.graph.outputs.append(mark.outputs[0])
    passes.RemoveUnusedNodesPass()(copy)
    return copy


def _before(nodes: Iterable[ir.Node | None]) -> set[ir.Node]:
    """Return some nodes and all that they are computed from."""
    found, left = set(), list(nodes)
    while left:
        if (node := left.pop()) is not None and node not in found:
            found.add(node)
            left += node.predecessors()
    return found


def _error(got: Array, want: Array) -> float:
    if got.shape != want.shape or measures.new_nonfinite(got, want):
        return math.inf
    scale = float(np.sqrt(np.mean(np.square(want, dtype=float), where=np.isfinite(want)))) if want.size else 0.0
    return measures.measure(got, want, OutputFacts(None, scale)).error


class Bisection:
    def __init__(
        self, exact: ir.Model, converted: ir.Model, opener: Opener, feed: Arrays, fails: Callable[[Arrays], bool]
    ) -> None:
        """`fails` says whether the model's own outputs on `feed` are wrong.

        If the graph is right on the CPU, a layer is wrong too where its error is well above the graph's. A small
        fault can grow, layer by layer, into a large one.
        """
        self._exact, self._converted, self._open, self._feed, self._fails = exact, converted, opener, feed, fails
        for model in (exact, converted):
            edit.infer_types(model)
        self._is_right_on_the_cpu = not fails(cpu.faithful_runner(converted.clone())(feed))

    def run(self, outputs: Iterable[str], limit: float, tell: Callable[[Probe], None]) -> BisectResult:
        graph, result = self._converted.graph, BisectResult(None)
        floats = {n.name for n in self._exact.graph if n.outputs[0].dtype == ir.DataType.FLOAT}
        suspects = _before(value.producer() for value in graph.outputs if value.name in set(outputs))
        unseen: dict[ir.Node, Probe] = {}
        while left := [n for n in graph if n in suspects and n.name in floats and n not in unseen]:
            node = left[len(left) // 2]
            result.probes.append(probe := self._probe(node, limit))
            tell(probe)
            if probe.outcome == "right":
                suspects -= _before([node])
            elif probe.outcome == "wrong":
                result.first = probe
                suspects &= _before(node.predecessors())
            else:
                unseen[node] = probe
                if len(unseen) >= _MOST_UNSEEN:
                    break
        result.unseen = [unseen[node] for node in graph if node in suspects and node in unseen]
        return result

    def _marked_value(self, model: ir.Model) -> Array:
        return cpu.faithful_runner(model)(self._feed)[_MARK]

    def _probe(self, node: ir.Node, limit: float) -> Probe:
        name = str(node.name)
        graphs = [self._exact, *[self._converted] * self._is_right_on_the_cpu]
        with ThreadPoolExecutor() as pool:
            on_the_cpu = pool.map(self._marked_value, [_marked(graph, name, alone=True) for graph in graphs])
            try:
                with self._open(_marked(self._converted, name)) as run:
                    outputs = run(self._feed)
            except PipelineError:
                return Probe(name, node.op_type, "cannot be marked")
        want, *rounded = on_the_cpu
        limit = min([limit, *(max(_BEYOND_ROUNDING * _error(own, want), _LEAST_ERROR) for own in rounded)])
        error = _error(outputs.pop(_MARK), want)
        outcome = "hides the fault" if not self._fails(outputs) else "wrong" if error > limit else "right"
        peak = float(np.abs(want).max(where=np.isfinite(want), initial=0))
        return Probe(name, node.op_type, outcome, *map(measures.rounded, (error if error < math.inf else None, peak)))


def on_batch(
    graphs: tuple[ir.Model, ir.Model],
    opener: Opener,
    comparator: Comparator,
    batch: Batch,
    usage: float,
    outputs: Sequence[str],
    tell: Callable[[Probe], None],
) -> BisectResult:
    """Follow some outputs of a batch with this usage of its tolerance. `graphs` are the exact and the converted."""
    # Where the tolerance is not on the error, a layer is wrong once it has half of the output's error.
    threshold = min(1, usage / 2)

    def fails(got: Arrays) -> bool:
        return comparator.check(got, batch, "", Findings()) > threshold

    limit = threshold * min(map(comparator.tolerances.limit, outputs))
    return Bisection(*graphs, opener, batch.inputs, fails).run(outputs, limit, tell)
