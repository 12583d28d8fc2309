"""Run a graph on the CPU, with ONNX Runtime."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from pipeline.errors import PipelineError
from pipeline.files import BackingFolder
from pipeline.graph import edit, files, upcast
from pipeline.runtime.manifest import Array, Arrays

_THREADS = 8  # fixed, so that sums are made in one order on every machine
_INLINE_BYTES = 1 << 16  # shape inference cannot read a constant from a second file
_FLOATS = {"tensor(float)": "float32", "tensor(float16)": "float16"}
_INTEGER_PRODUCT = re.compile(r"Integer|^QLinear(Conv|MatMul)$|^Q(Attention|Gemm)$|^DynamicQuantize(LSTM|MatMul)$")


class CannotRun(PipelineError):
    """ONNX Runtime refuses a graph, or fails on a batch."""

    def __init__(self, error: Exception) -> None:
        text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:h|cc):\d+ .*?\) (?=\w)", "", str(error))
        super().__init__(" ".join(text.split())[:600])


def _multiplies_integers(model: ir.Model) -> bool:
    return any(_INTEGER_PRODUCT.search(node.op_type) for node in model.graph.all_nodes())


class Runner:
    def __init__(self, model: Path | ir.Model) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _THREADS
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        # A check should run the graph as written: no fused approximations, and no int8 kernels for Q/DQ pairs.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if isinstance(model, ir.Model):
            if _multiplies_integers(model):
                # On an x86 CPU without VNNI, products of uint8 and int8 saturate. These make the weights uint8.
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
                options.add_session_config_entry("session.x64quantprecision", "1")
            self._folder = BackingFolder()
            files.save_weights_apart(model, path := self._folder.path / files.MODEL, _INLINE_BYTES)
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


def faithful_runner(path: Path | ir.Model) -> Runner:
    """Return a runner that rounds every fp16 and bf16 tensor for real. Given a model, this uses it up.

    Left alone, ONNX Runtime computes chains of fp16 nodes in float32 and so hides overflow.
    """
    model = files.load(path) if isinstance(path, Path) else path
    edit.infer_types(model)
    half_nodes = list(filter(upcast.is_half, model.graph.all_nodes()))
    for number, node in enumerate(half_nodes):
        upcast.upcast(node, f"rounding_{number}")
    return Runner(model if half_nodes or _multiplies_integers(model) else path)
