"""The snapshot of a TensorFlow model: a SavedModel with one function, whose bytes are the same each time."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from pipeline.config.model import ExportSettings, SourceSettings
from pipeline.data.interface import Declared, Interface
from pipeline.data.pixels import TO_NHWC
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.sources import base, common
from pipeline.sources.tensorflow import exporting
from pipeline.sources.tensorflow.loaded import LoadedGraph, in_own_layout, refuse_state

_FOLDER = "saved_model"
_CPU = "/CPU:0"  # on a GPU the reference would be computed in TF32


def _specs(interface: Interface) -> list[Any]:
    """Name the inputs by position: TensorFlow changes a name that is not an identifier."""
    specs = []
    for index, tensor in enumerate(interface.inputs):
        shape = [axis if isinstance(axis, int) else None for axis in tensor.shape]
        shape = [shape[axis] for axis in TO_NHWC] if tensor.name in interface.nhwc else shape
        specs.append(tf.TensorSpec(shape, tensor.dtype, name=f"input_{index}"))
    return specs


def _refuse_state(function: Any, arrays: list[Any]) -> None:
    variables = [v for v in function.variables if not v.trainable and v.dtype.is_floating]
    before = [variable.numpy() for variable in variables]
    with tf.device(_CPU):
        _ = variables and function(*map(tf.constant, arrays))
    pairs = zip(variables, before, strict=True)
    refuse_state([v.name.removesuffix(":0") for v, old in pairs if not np.array_equal(v.numpy(), old, equal_nan=True)])


class SavedModelSource:
    mixes_samples = False
    fallback = Declared("input", "float32")

    def __init__(self, loaded: LoadedGraph, settings: SourceSettings) -> None:
        self._loaded, self._keep = loaded, settings.outputs
        self.inputs = loaded.inputs

    def save(self, folder: Path, interface: Interface, example: Arrays) -> list[Tensor]:
        names = [tensor.name for tensor in interface.inputs]

        def named(*tensors: Any) -> dict[str, Any]:
            result = self._loaded.call(dict(zip(names, tensors, strict=True)))
            if isinstance(result, dict) and len(result) == len(self._keep) == 1:
                result = next(iter(result.values()))  # a lone output may be given any name
            return common.named_outputs(result, tf.is_tensor, self._keep, names)

        feed = in_own_layout(example, interface)
        module = tf.Module()
        with tf.device(_CPU):
            outputs = named(*(tf.constant(feed[name]) for name in names))
        module.serve = tf.function(lambda *tensors: list(named(*tensors).values()), input_signature=_specs(interface))
        traced = module.serve.get_concrete_function()
        _refuse_state(traced, [feed[name] for name in names])
        # `variables` has no steady order, and the captured handles have.
        handles = [id(handle) for handle in traced.captured_inputs]
        used = sorted(
            (v for v in traced.variables if id(v.handle) in handles), key=lambda v: handles.index(id(v.handle))
        )
        module.held = [self._loaded.variables(), used]
        tf.saved_model.save(module, str(folder / _FOLDER))
        (folder / _FOLDER / "fingerprint.pb").unlink(missing_ok=True)  # it holds a random id
        return common.described({name: np.asarray(tensor) for name, tensor in outputs.items()})

    def restore(self, folder: Path, interface: Interface) -> SavedModelSnapshot:
        return SavedModelSnapshot(folder, interface)


class SavedModelSnapshot(base.Snapshot):
    def __init__(self, folder: Path, interface: Interface) -> None:
        with tf.device(_CPU):
            self._module = tf.saved_model.load(str(folder / _FOLDER))
        self._interface = interface

    def run(self, feed: Arrays) -> Arrays:
        feed = in_own_layout(feed, self._interface)
        with tf.device(_CPU):
            results = self._module.serve(*(feed[tensor.name] for tensor in self._interface.inputs))
        return {
            tensor.name: np.asarray(result) for tensor, result in zip(self._interface.outputs, results, strict=True)
        }

    def weights(self) -> Arrays:
        """Names can repeat, so each starts with its place in the order of use."""
        return {f"{place}.{v.name.removesuffix(':0')}": v.numpy() for place, v in enumerate(self._module.held[1])}

    def export(self, example: Arrays, settings: ExportSettings) -> tuple[ir.Model, str]:
        specs = _specs(self._interface)
        inputs = {spec.name: tensor.name for spec, tensor in zip(specs, self._interface.inputs, strict=True)}
        outputs = {tensor.name: f"output_{index}" for index, tensor in enumerate(self._interface.outputs)}
        # tf2onnx takes a constant that was made outside the function for an input, so each is made again inside it.
        (serve,) = self._module.serve.concrete_functions
        serve.set_external_captures(
            [t if t.dtype == tf.resource else functools.partial(tf.constant, t.numpy()) for t in serve.captured_inputs]
        )
        function = tf.function(lambda *tensors: dict(zip(outputs.values(), self._module.serve(*tensors), strict=True)))
        nchw = [f"{old}:0" for old, name in inputs.items() if name in self._interface.nhwc]
        return exporting.convert("from_function", (function, specs), nchw, inputs, outputs, settings)
