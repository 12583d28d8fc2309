"""The `onnx.backend` interface: `prepare(model, device="CUDA:0").run(x)`, `run_model` and `run_node`."""

from __future__ import annotations

import re
import tempfile
import threading
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.backend.base import Backend, BackendRep, namedtupledict
from onnx_ir.passes import common as passes
from pydantic import ValidationError

from pipeline.building import parser
from pipeline.config.build import BuildSettings
from pipeline.config.model import DType
from pipeline.data.interface import Declared
from pipeline.errors import EngineError, InputError, SettingsError
from pipeline.graph import edit, files, lint, simplify
from pipeline.paths.onnx import static_shapes
from pipeline.runtime import Engine, cuda, trt
from pipeline.runtime.manifest import Array, Arrays
from pipeline.sources.onnx.source import declared
from pipeline.workflow import host

__all__ = ["TensorRTBackend", "TensorRTBackendRep", "prepare", "run_model", "run_node", "supports_device"]
_NO_MEANING_HERE = ("max_batch_size", "serialize_engine", "verbose")  # onnx-tensorrt takes these
_DTYPES = get_args(get_args(DType)[0])
_OPTIONS = ("workspace", "optimization_level", "tf32", "aux_streams", "sparsity", "timing_cache")


def _index(device: str) -> int:
    if not (found := re.fullmatch(r"CUDA(?::(\d+))?", str(device), re.IGNORECASE)):
        raise EngineError(f"TensorRT runs on 'CUDA' or 'CUDA:<number>', not on '{device}'.")
    return int(found[1] or 0)


class TensorRTBackendRep(BackendRep):
    """A model, and an engine for each of the last `max_engines` sets of input shapes."""

    def __init__(self, model: ir.Model, device: int, settings: BuildSettings, max_engines: int) -> None:
        self._model, self._device, self._settings, self._most = model, device, settings, max_engines
        self._inputs = [declared(value) for value in model.graph.inputs if not value.is_initializer()]
        self._outputs = {str(v.name): declared(v).dtype if v.type else None for v in model.graph.outputs}
        self._tuple = namedtupledict("Outputs", list(self._outputs))
        self._engines: OrderedDict[Engine, tuple[object, dict[str, bytes]]] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Take one array, a list in the model's order, or a dict. Give a tuple that also takes the outputs' names."""
        feed = self._feed(inputs)
        with self._lock:
            engine = self._engine(feed)
            outputs = engine({tensor.name: feed[tensor.name] for tensor in engine.manifest.inputs})
        return self._tuple(*(np.asarray(outputs[name], dtype) for name, dtype in self._outputs.items()))

    @property
    def engines(self) -> list[Engine]:
        """The cached engines, the one used last at the end."""
        return list(self._engines)

    def _feed(self, inputs: Any) -> Arrays:
        names = [tensor.name for tensor in self._inputs]
        values = list(inputs) if isinstance(inputs, Sequence) else [inputs]
        if isinstance(inputs, Mapping):
            values = [inputs[name] for name in names] if inputs.keys() == set(names) else [None] * (len(names) + 1)
        if len(values) != len(names):
            raise InputError(f"The model takes {', '.join(names) or 'no input'}. Pass a list in that order, or a dict.")
        return {tensor.name: _checked(tensor, value) for tensor, value in zip(self._inputs, values, strict=True)}

    def _engine(self, feed: Arrays) -> Engine:
        shapes = [array.shape for array in feed.values()]
        for engine, (own, constants) in self._engines.items():
            if own == shapes and all(feed[name].tobytes() == content for name, content in constants.items()):
                self._engines.move_to_end(engine)
                return engine
        try:
            cuda.describe(self._device)
        except EngineError as error:
            raise EngineError(f"The model needs an NVIDIA GPU to run, and {error}.") from None
        with tempfile.TemporaryDirectory() as folder, cuda.Device(self._device):  # TensorRT builds for this one
            static_shapes.write(self._model, feed, self._settings, Path(folder))
            engine = Engine.load(folder, self._device)
        taken = {tensor.name for tensor in engine.manifest.inputs}
        self._engines[engine] = shapes, {name: array.tobytes() for name, array in feed.items() if name not in taken}
        if len(self._engines) > self._most:
            self._engines.popitem(last=False)[0].close()
        return engine


def _checked(tensor: Declared, value: Any) -> Array:
    array = np.asarray(value, None if hasattr(value, "dtype") else tensor.dtype)
    shape = array.shape if tensor.shape is None else tensor.shape
    fits = len(shape) == array.ndim and all(
        a == n for a, n in zip(shape, array.shape, strict=True) if isinstance(a, int)
    )
    if array.dtype.name != tensor.dtype or not fits:
        wanted = ", ".join(str(axis or "?") for axis in shape)
        raise InputError(
            f"Input '{tensor.name}' is {array.dtype}{list(array.shape)}; the model takes {tensor.dtype}[{wanted}]."
        )
    return array


def _settings(backend: str, options: dict[str, Any]) -> BuildSettings:
    if size := options.pop("max_workspace_size", None):
        options["workspace"] = size
    build = {name: value for name, value in options.items() if name not in _NO_MEANING_HERE}
    if unknown := build.keys() - set(_OPTIONS):
        raise SettingsError(f"prepare() has no option '{min(unknown)}'. It takes: {', '.join(_OPTIONS)}.")
    try:
        return BuildSettings.model_validate({"backend": host.usable_backend(backend), "build": build})
    except ValidationError as error:
        raise SettingsError(f"prepare(): {error.errors()[0]['loc'][-1]}: {error.errors()[0]['msg']}") from None


def _read(model: onnx.ModelProto | bytes | str | Path) -> ir.Model:
    if isinstance(model, str | Path):
        return files.load(Path(model))
    try:  # a copy, so that the caller may go on editing theirs
        return ir.from_proto(onnx.load_from_string(model if isinstance(model, bytes) else model.SerializeToString()))
    except DecodeError:
        raise EngineError("These bytes are not an ONNX model. Pass onnx.load(path), or the path.") from None


class TensorRTBackend(Backend):
    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto | bytes | str | Path,
        device: str = "CUDA:0",
        *,
        backend: str = "auto",
        max_engines: int = 8,
        **options: Any,
    ) -> TensorRTBackendRep:
        """Refuse operators that TensorRT lacks. An engine is built on the first run of each shape."""
        settings, index = _settings(backend, options), _index(device)
        graph = simplify.fit_for_lowering(_read(model))
        passes.InlinePass()(graph)
        edit.name_nodes(graph)
        edit.infer_types(graph)
        lint.refuse_training_mode(graph)
        for value in (*graph.graph.inputs, *graph.graph.outputs):
            if value.type and not value.is_initializer() and declared(value).dtype not in _DTYPES:
                raise EngineError(
                    f"'{value.name}' is {declared(value).dtype}. An engine takes and gives {', '.join(_DTYPES)}."
                )
        lint.refuse_random_numbers(graph)
        simplify.lower(lowered := graph.clone(), static_shapes.UNCHECKED_REWRITES)
        # Some rewrites need the shapes or the values of a feed.
        hopeful = simplify.lowered_operators()
        nodes = [node for node in lowered.graph.all_nodes() if node.op_type not in hopeful]
        parser.refuse_operators(trt.load(settings.backend), nodes)
        if any(value.dtype == ir.DataType.DOUBLE for value in edit.values(graph)):
            warnings.warn("TensorRT has no float64, so this model computes in float32.", stacklevel=2)
        return TensorRTBackendRep(graph, index, settings, max(max_engines, 1))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CUDA:0", **options: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CUDA:0", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Run one node, at `opset_version` or else at the opset that last changed its operator."""
        names = list(filter(None, node.input))
        if isinstance(inputs, Mapping):
            if inputs.keys() != set(names):
                raise InputError(f"The node takes {', '.join(names)}, and was given {', '.join(map(str, inputs))}.")
            inputs = [inputs[name] for name in names]
        arrays = list(map(np.asarray, inputs if isinstance(inputs, Sequence) else [inputs]))
        if len(arrays) != len(names):
            raise InputError(f"The node takes {', '.join(names)}, and was given {len(arrays)} arrays.")
        feed = dict(zip(names, arrays, strict=True))
        make, known = onnx.helper, onnx.defs.has(node.op_type, node.domain)
        opset = options.pop(
            "opset_version", onnx.defs.get_schema(node.op_type, node.domain).since_version if known else 1
        )
        graph = make.make_graph(
            [node],
            node.op_type,
            [make.make_tensor_value_info(n, make.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feed.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        model = make.make_model(graph, opset_imports=[make.make_opsetid(node.domain, opset)])
        return cls.run_model(model, feed, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has that GPU."""
        try:
            cuda.describe(_index(device))
        except EngineError:
            return False
        return True


prepare = TensorRTBackend.prepare
run_model = TensorRTBackend.run_model
run_node = TensorRTBackend.run_node
supports_device = TensorRTBackend.supports_device
