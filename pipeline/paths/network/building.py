"""Call the user's function on an empty network, and build it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.building.builder import Builder
from pipeline.errors import BadSetting
from pipeline.paths import native
from pipeline.paths.base import BuildInputs
from pipeline.paths.build_spec import BuildSpec
from pipeline.results import BuildResult
from pipeline.runtime.manifest import Array
from pipeline.runtime.trt import Backend
from pipeline.user import code


def build(spec: BuildSpec, earlier: BuildInputs, folder: Path) -> BuildResult:
    """The function sees floats in the engine's precision only, so that one function serves fp32 and fp16."""
    backend, interface, name = native.start(spec), spec.interface, str(spec.settings.network)
    builder, floats = Builder(backend, spec.settings.build), "float16" if spec.precision == "fp16" else "float32"
    network, inputs = builder.network, {}
    for tensor in interface.inputs:
        shape = [size if isinstance(size, int) else -1 for size in tensor.shape]
        added = network.add_input(tensor.name, backend.dtype(tensor.dtype.replace("float64", "float32")), shape)
        inputs[tensor.name] = _with_floats(backend, network, added, floats)
    # TensorRT does not copy weights, so these must live until the build ends.
    typed = {
        key: _copy(array, floats if array.dtype.kind == "f" else array.dtype.name)
        for key, array in earlier.model().weights().items()
    }
    fill = code.load(name)
    backend.take_errors()
    try:
        with code.blaming(name):
            outputs = fill(network=network, inputs=inputs, weights=typed, trt=backend.api)
    finally:
        complaint = backend.logged_errors()
    if complaint:
        raise BadSetting(("network",), f"{backend} refuses a layer that {name} adds: {complaint}")
    wanted = [tensor.name for tensor in interface.outputs]
    if not isinstance(outputs, Mapping) or set(outputs) != set(wanted):
        given = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
        raise BadSetting(("network",), f"{name} returned {given}. Return a dict with a tensor for each of {wanted}.")
    for output in wanted:
        if not isinstance(outputs[output], backend.api.ITensor):
            problem = f"{name} returned a {type(outputs[output]).__name__} for '{output}'."
            raise BadSetting(("network",), f"{problem} Return a tensor, such as layer.get_output(0).")
        # A copy, since an input, or one tensor under two names, cannot be renamed.
        result = _with_floats(backend, network, network.add_identity(outputs[output]).get_output(0), "float32")
        result.name = output
        network.mark_output(result)
        if not _has_shape(result):
            raise BadSetting(("network",), f"the layers of {name} do not fit together: {backend.take_errors()}")
    built = native.finish(builder, interface, spec.ranges, spec.settings.build, spec.title)
    native.save(built, spec, backend, folder)
    return BuildResult(parsed_shapes=built.parsed_shapes)


def _has_shape(tensor: Any) -> bool:
    """Some releases raise, and others give a rank of -1, on which len() would."""
    try:
        return bool(tensor.shape.__len__() >= 0)
    except RuntimeError:
        return False


def _copy(array: Array, dtype: str) -> Array:
    """TensorRT takes only NumPy's own dtype objects, and `astype` keeps an equal one that states its byte order."""
    copy = np.empty(array.shape, dtype)
    copy[...] = array
    return copy


def _with_floats(backend: Backend, network: Any, tensor: Any, floats: str) -> Any:
    """Cast a tensor of floats, and leave any other as it is."""
    if backend.dtype_name(tensor.dtype) not in {"float16", "float32"} - {floats}:
        return tensor
    return network.add_cast(tensor, backend.dtype(floats)).get_output(0)
