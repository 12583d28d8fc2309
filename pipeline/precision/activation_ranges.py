"""Measure how large every float32 tensor of a graph gets on the samples."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from pipeline.graph import cpu, edit
from pipeline.runtime.manifest import Arrays


def of_weight(tensor: ir.TensorProtocol) -> float:
    array = tensor.numpy()
    return float(np.abs(array).max(where=np.isfinite(array), initial=0)) if array.dtype.kind == "f" else 0.0


def measure(model: ir.Model, feeds: Iterable[Arrays]) -> dict[str, float]:
    """Return each tensor's largest finite magnitude. This uses up `model`.

    The graph itself reduces each tensor to a number, so memory stays flat.
    """
    edit.infer_types(model)
    graph = model.graph
    zero = ir.val("magnitude_zero", const_value=ir.tensor(np.zeros((), np.float32)))
    graph.register_initializer(zero)
    watched = [
        v
        for v in (*graph.inputs, *(v for node in graph for v in node.outputs))
        if v.name and v.dtype == ir.DataType.FLOAT
    ]
    if not watched:
        return {}
    graph.outputs.clear()
    for number, value in enumerate(watched):
        infinite = ir.node("IsInf", [value])
        size = ir.node("Abs", [value])
        finite = ir.node("Where", [infinite.outputs[0], zero, size.outputs[0]])
        largest = ir.node("ReduceMax", finite.outputs, {"keepdims": 0})
        probe = [infinite, size, finite, largest]
        for step, node in enumerate(probe):
            node.name = node.outputs[0].name = f"magnitude_{number}_{step}"
        largest.outputs[0].dtype = ir.DataType.FLOAT
        edit.place_after(graph, value, probe)
        graph.outputs.append(largest.outputs[0])
    run = cpu.Runner(model)
    peaks = np.zeros(len(watched))
    for feed in feeds:
        peaks = np.fmax(peaks, list(run(feed).values()))
    return {str(value.name): float(peak) for value, peak in zip(watched, peaks, strict=True)}
