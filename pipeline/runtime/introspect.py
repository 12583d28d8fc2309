"""Describe an engine that has no manifest, such as one from trtexec, by asking TensorRT."""

from __future__ import annotations

import hashlib
import importlib.util
import re
from pathlib import Path
from typing import Any

from pipeline.errors import EngineError
from pipeline.runtime import compatibility, cuda, trt
from pipeline.runtime.manifest import UNKNOWN, Bounds, BuiltFor, Manifest, Profile, Range, Tensor

_ONNX_START = b"\x08"  # the field that holds the IR version


def without_header(content: bytes) -> bytes:
    """Ultralytics writes a length, and that many bytes of JSON, before an engine."""
    end = 4 + int.from_bytes(content[:4], "little")
    return content[end:] if content[4:5] == b"{" and content[end - 1 : end] == b"}" else content


def describe(file: Path, device: int, allow_host_code: bool = False) -> Manifest:
    """Nothing vouches for such a file, so each installed TensorRT is tried."""
    content = file.read_bytes()
    if not content or without_header(content).startswith((_ONNX_START, b"version https")):
        raise EngineError(f"{file} is not a TensorRT engine. `trt-pipeline convert` makes one from an ONNX model.")
    try:
        gpu = cuda.describe(device)
    except EngineError as error:
        raise EngineError(f"{file} has no manifest, so only a GPU can read it, and {error}.") from None
    refusals = []
    installed = [name for name, module in trt.MODULES.items() if importlib.util.find_spec(module)]
    for name in installed or trt.MODULES:
        try:
            backend = trt.load(name)
            with cuda.Device(device):
                return _read(file, content, backend, {"version_compatible": True} if allow_host_code else {})
        except EngineError as error:
            refusals.append(f"\n  {error}")
    if not allow_host_code and re.search("host.?code", "".join(refusals), re.IGNORECASE):
        raise EngineError(
            f"{file} is version-compatible, and so holds a runtime that would run as code on this machine. "
            "If you trust the file, pass `allow_host_code=True`, or --allowHostCode on the command line."
        )
    raise EngineError(
        f"{file} does not load on {gpu}. An engine needs the flavour and version of TensorRT that built it, and "
        f"often the same GPU; rebuild it with `trt-pipeline convert`.{''.join(refusals)}"
    )


def _read(file: Path, content: bytes, backend: trt.Backend, options: dict[str, Any]) -> Manifest:
    backend.take_errors()
    runtime = backend.create_runtime(options)
    engine = runtime.deserialize_cuda_engine(without_header(content))
    if engine is None:
        raise EngineError(f"{backend}: {backend.take_errors()}")
    tensors = [_tensor(engine, engine.get_tensor_name(index), backend) for index in range(engine.num_io_tensors)]
    inputs = [t for t in tensors if engine.get_tensor_mode(t.name) == backend.api.TensorIOMode.INPUT]
    profiles = tuple(_profile(engine, inputs, index, backend) for index in range(engine.num_optimization_profiles))
    dims, named = {}, []
    for tensor in inputs:
        shape = tuple(size if size >= 0 else f"{tensor.name}_{axis}" for axis, size in enumerate(tensor.shape))  # type: ignore[operator]
        bounds = [profile.shapes[tensor.name] for profile in profiles]
        for axis, label in enumerate(shape):
            if isinstance(label, str):
                tuned = tuple(dict.fromkeys(b.opt[axis] for b in bounds))
                dims[label] = Range(min(b.min[axis] for b in bounds), tuned, max(b.max[axis] for b in bounds))
        named.append(Tensor(tensor.name, tensor.dtype, shape))
    del engine  # before the runtime that made it
    return Manifest(
        name=file.name,
        file=file.name,
        precision=UNKNOWN,
        backend=backend.name,
        inputs=tuple(named),
        outputs=tuple(tensor for tensor in tensors if tensor not in inputs),
        dims=dims,
        profiles=profiles,
        hashes={"engine": hashlib.sha256(content).hexdigest()},
        toolchain={trt.MODULES[backend.name]: backend.version},
        target=BuiltFor(compatibility.this_platform()),
        options=options,
    )


def _tensor(engine: Any, name: str, backend: trt.Backend) -> Tensor:
    dtype, layout = engine.get_tensor_dtype(name), engine.get_tensor_format(name)
    numpy_name = backend.dtype_name(dtype)
    if not numpy_name or layout != backend.api.TensorFormat.LINEAR:
        raise EngineError(f"{backend}: '{name}' is {dtype.name} in the layout {layout.name}, which NumPy lacks.")
    return Tensor(name, numpy_name, tuple(engine.get_tensor_shape(name)))


def _profile(engine: Any, inputs: list[Tensor], index: int, backend: trt.Backend) -> Profile:
    shapes = {t.name: Bounds(*map(tuple, engine.get_tensor_profile_shape(t.name, index))) for t in inputs}
    values = {
        t.name: Bounds(*map(tuple, backend.profile_values(engine, index, t.name)))
        for t in inputs
        if engine.is_shape_inference_io(t.name)
    }
    return Profile(shapes, values)
