"""Run a graph on the CPU, with ONNX Runtime."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from pipeline.errors import PipelineError
from pipeline.graph import edit, files
from pipeline.runtime.manifest import Array, Arrays

_THREADS = 8  # fixed, so that sums are made in one order on every machine
_FLOATS = {"tensor(float)": "float32", "tensor(float16)": "float16"}
_NOT_ROUNDED = frozenset(("Cast", "CastLike", "If", "Loop", "Scan", "Shape", "Size"))


class CannotRun(PipelineError):
    """ONNX Runtime refuses a graph, or fails on a batch."""

    def __init__(self, error: Exception) -> None:
        text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:h|cc):\d+ .*?\) (?=\w)", "", str(error))
        super().__init__(" ".join(text.split())[:600])


class Runner:
    def __init__(self, model: Path | ir.Model) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _THREADS
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        # A judge should run the graph as written: no fused approximations, and no int8 kernels for Q/DQ pairs.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if isinstance(model, ir.Model):
            self._folder = tempfile.TemporaryDirectory()
            files.save(model, path := Path(self._folder.name, files.MODEL))
            model = path
        try:
            self._session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise CannotRun(error) from None
        self._floats = {i.name: _FLOATS[i.type] for i in self._session.get_inputs() if i.type in _FLOATS}
        self._outputs = [output.name for output in self._session.get_outputs()]

    def __call__(self, feed: Mapping[str, Array]) -> Arrays:
        with np.errstate(over="ignore"):
            feed = {name: np.asarray(a, self._floats.get(name)) for name, a in feed.items()}
        try:
            return dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        except Exception as error:
            raise CannotRun(error) from None


def faithful_runner(path: Path) -> Runner:
    """Return a runner that rounds every float16 tensor for real.

    Left alone, ONNX Runtime computes chains of float16 nodes in float32 and so hides overflow.
    """
    model = files.load(path)
    edit.infer_types(model)
    half_nodes = [
        node
        for node in model.graph.all_nodes()
        if node.op_type not in _NOT_ROUNDED
        and "Sequence" not in node.op_type
        and any(value is not None and value.dtype == ir.DataType.FLOAT16 for value in node.inputs)
    ]
    for number, node in enumerate(half_nodes):
        _compute_in_float32(node, f"rounding_{number}")
    return Runner(model if half_nodes else path)


def _compute_in_float32(node: ir.Node, prefix: str) -> None:
    graph = node.graph
    assert isinstance(graph, ir.Graph)
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype == ir.DataType.FLOAT16:
            widen = edit.cast(value, ir.DataType.FLOAT, f"{prefix}_in_{index}")
            graph.insert_before(node, widen)
            node.replace_input_with(index, widen.outputs[0])
    for index, value in enumerate(node.outputs):
        if value.dtype == ir.DataType.FLOAT16:
            uses = list(value.uses())
            narrow = edit.cast(value, ir.DataType.FLOAT16, f"{prefix}_out_{index}")
            graph.insert_after(node, narrow)
            rounded = narrow.outputs[0]
            rounded.name, value.name = value.name, rounded.name
            rounded.shape, value.type = value.shape, ir.TensorType(ir.DataType.FLOAT)
            for use in uses:
                use.node.replace_input_with(use.idx, rounded)
            for position, output in enumerate(graph.outputs):
                if output is value:
                    graph.outputs[position] = rounded
