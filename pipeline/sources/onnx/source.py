"""Load and run an ONNX model. Its export is the graph itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.config import locations
from pipeline.config.model import ExportSettings, SourceSettings
from pipeline.data.interface import Declared, Interface
from pipeline.errors import BadSetting, PipelineError
from pipeline.graph import canonical, cpu, files, lint
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.sources import base, common
from pipeline.sources.onnx.any_batch import AnyBatch
from pipeline.user import code


@contextmanager
def reproducible(own_process: bool) -> Iterator[None]:
    yield


def adopt(model: object, settings: SourceSettings) -> OnnxSource:
    if not isinstance(model, onnx.ModelProto):
        raise BadSetting(("source",), f"it returned a {type(model).__name__}. Return an onnx.ModelProto.")
    (copy := onnx.ModelProto()).CopyFrom(model)  # onnx_ir renames tensors inside the message that it is given
    return OnnxSource(ir.from_proto(copy), settings)


def load(settings: SourceSettings) -> OnnxSource:
    if locations.function(settings.source):
        return adopt(code.call(settings.source, settings.args), settings)
    path = common.model_path(settings)
    if path.is_dir():
        raise BadSetting(("source",), f"{path} is a folder. Name the .onnx file in it.")
    if hub := locations.hub_model(settings.source):
        for name in files.external_files(path):
            common.hub_file(settings, Path(str(hub.file)).with_name(name).as_posix())
    return OnnxSource(files.load(path), settings)


def declared(value: ir.Value) -> Declared:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise PipelineError(
            f"The model's '{value.name}' is {value.type}, and an engine takes and gives numeric tensors only. "
            "Export the model without it; an output can also be left out of `outputs`."
        )
    sizes = (axis if isinstance(axis, int) else axis.value for axis in value.shape or ())
    shape = tuple(None if isinstance(size, int) and size <= 0 else size for size in sizes)
    return Declared(str(value.name), value.type.dtype.numpy().name, None if value.shape is None else shape)


def _fixed_batch(model: ir.Model, interface: Interface) -> int | None:
    """Return the batch size that the graph fixes, if the settings make it dynamic."""
    inputs = (declared(value) for value in model.graph.inputs if not value.is_initializer())
    sizes = {
        own.shape[tensor.shape.index(interface.batch)]
        for own, tensor in zip(inputs, interface.inputs, strict=True)
        if own.shape is not None and interface.batch in tensor.shape
    }
    return size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else None


class OnnxSource:
    fallback = Declared("input")

    def __init__(self, model: ir.Model, settings: SourceSettings) -> None:
        self._model = model
        self._keep = settings.outputs
        self.mixes_samples = any(node.op_type.startswith("DynamicQuantize") for node in model.graph.all_nodes())
        self.inputs = [declared(value) for value in model.graph.inputs if not value.is_initializer()]

    def save(self, folder: Path, interface: Interface, example: Arrays) -> list[Tensor]:
        lint.refuse_training_mode(self._model)
        canonical.part_outputs_from_inputs(self._model)
        available = {str(value.name): value for value in self._model.graph.outputs}
        outputs = []
        keep = [f"{name}_out" if name not in available and f"{name}_out" in available else name for name in self._keep]
        for name in common.kept(list(available), keep):
            output = declared(available[name])
            shape = tuple(axis if axis and axis == interface.batch else -1 for axis in output.shape or ())
            outputs.append(Tensor(name, str(output.dtype), shape))
        unranked = [tensor.name for tensor in outputs if available[tensor.name].shape is None]
        inputs = interface.inputs
        if size := _fixed_batch(self._model, interface):
            inputs = tuple(
                replace(t, shape=tuple(size if a == interface.batch else a for a in t.shape)) for t in inputs
            )
        canonical.conform(self._model, inputs, outputs)
        for name in unranked:
            available[name].shape = None
        files.save(self._model, folder / files.MODEL)
        if unranked:
            ran = common.described(OnnxSnapshot(folder, interface).run(example))
            outputs = [seen if seen.name in unranked else known for known, seen in zip(outputs, ran, strict=True)]
        return outputs

    def restore(self, folder: Path, interface: Interface) -> OnnxSnapshot:
        return OnnxSnapshot(folder, interface)


def restore(settings: SourceSettings, folder: Path, interface: Interface) -> OnnxSnapshot:
    return OnnxSnapshot(folder, interface)


class OnnxSnapshot(base.Snapshot):
    def __init__(self, folder: Path, interface: Interface) -> None:
        self._path, self._interface = folder / files.MODEL, interface

    @functools.cached_property
    def _runner(self) -> Callable[[Arrays], Arrays]:
        try:
            return cpu.faithful_runner(self._path)
        except cpu.CannotRun as refusal:
            return self._slow_runner(refusal)

    def _slow_runner(self, refusal: cpu.CannotRun) -> Callable[[Arrays], Arrays]:
        """Fall back on ONNX's own evaluator, which knows every operator in every dtype."""
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        model = files.load(self._path)
        foreign = [node for node in model.graph.all_nodes() if node.domain not in ("", "ai.onnx", "ai.onnx.ml")]
        if foreign and not model.functions:
            listed = "".join(f"\n  {text}" for text in lint.describe_faults((node, "unknown") for node in foreign))
            raise PipelineError(f"ONNX Runtime cannot run the model, so there is no reference: {refusal}{listed}")
        with code.blaming("Loading the model", f"ONNX Runtime refused it too: {refusal}"):
            evaluator = ReferenceEvaluator(onnx.load(self._path))
        return lambda feed: dict(zip(evaluator.output_names, map(np.asarray, evaluator.run(None, feed)), strict=True))

    @functools.cached_property
    def _any_batch(self) -> AnyBatch | None:
        """The saved graph keeps a fixed batch size, so that the reference is that of the file as it was."""
        size = self._interface.batch and _fixed_batch(files.load(self._path), self._interface)
        return AnyBatch(self._path, self._runner, self._interface, size) if size else None

    def run(self, feed: Arrays) -> Arrays:
        return self._any_batch.run(feed) if self._any_batch else self._runner(feed)

    def weights(self) -> Arrays:
        return {str(tensor.name): tensor.numpy() for tensor in files.weights(files.load(self._path))}

    def export(self, example: Arrays, settings: ExportSettings) -> tuple[ir.Model, str]:
        return self._any_batch.graph(example) if self._any_batch else files.load(self._path), "none"
