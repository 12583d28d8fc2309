"""Measure how large every float32 tensor of a graph gets on the samples."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import numpy as np
import onnx_ir as ir

from pipeline.graph import cpu, edit
from pipeline.graph.ops import Ops
from pipeline.runtime.manifest import Arrays


def measure(model: ir.Model, feeds: Callable[[], Iterable[Arrays]]) -> dict[str, float]:
    """Return the largest finite magnitude of each input, activation and weight. Its types must have been inferred."""
    graph, peaks, computed = model.graph, {}, []
    for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
        if value.name and value.dtype == ir.DataType.FLOAT:
            if (array := edit.constant(value)) is None:
                computed.append(value.name)
            else:
                peak = max(array.max(initial=0), -array.min(initial=0))
                peaks[value.name] = float(
                    peak if np.isfinite(peak) else np.abs(array[np.isfinite(array)]).max(initial=0)
                )
    peaks |= _of_activations(model, computed, feeds(), skip_infinity=False)
    # Leaving out infinities, as an attention mask has them, costs three more passes over a tensor.
    infinite = [name for name in computed if np.isinf(peaks[name])]
    return peaks | _of_activations(model, infinite, feeds(), skip_infinity=True)


def _of_activations(
    model: ir.Model, names: Collection[str], feeds: Iterable[Arrays], skip_infinity: bool
) -> dict[str, float]:
    """The graph itself reduces each tensor to its least and greatest value, so memory stays flat."""
    if not names:
        return {}
    graph = (model := model.clone()).graph
    values, ends = ir.convenience.create_value_mapping(graph), []
    for number, name in enumerate(names):
        op, watched = Ops(), values[name]
        if skip_infinity:
            watched = op.Where(op.IsInf(watched), 0.0, watched)
        ends += [op.ReduceMax(watched, keepdims=0), op.ReduceMin(watched, keepdims=0)]
        op.insert_after(values[name], f"range_{number}")
    for end in ends:
        end.dtype = ir.DataType.FLOAT
    graph.outputs.clear()
    graph.outputs.extend(ends)
    run, peaks = cpu.Runner(model), np.zeros(len(names))
    for feed in feeds:
        greatest, least = np.reshape(list(run(feed).values()), (-1, 2)).T
        peaks = np.fmax(peaks, np.fmax(greatest, -least))
    return dict(zip(names, peaks.tolist(), strict=True))
