"""Write one engine as a model of a Triton repository."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from pipeline import backends, paths
from pipeline.files import is_worth_linking, link_or_keep
from pipeline.results import Verdict
from pipeline.runtime import compatibility
from pipeline.runtime import manifest as manifests
from pipeline.runtime.manifest import Manifest, Tensor

_VERSION = "1"
_NATIVE, _PYTHON = "tensorrt", "python"  # Triton's backends
_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64"}  # the others are NumPy's names in capitals
_ALLOCATION = '"execution_context_allocation_strategy"'
_OUR_RUNTIME_ONLY = {"strip_weights", "weight_streaming", "version_compatible", "dla"}


def backend_of(manifest: Manifest) -> str:
    """Triton's TensorRT backend takes a plain `tensorrt` engine with no scalars. Our runtime serves the others."""
    plain = backends.named(manifest.backend).served_by_triton and not (manifest.hosted or manifest.plugins)
    has_scalar = any(not tensor.shape for tensor in (*manifest.inputs, *manifest.outputs))
    return _NATIVE if plain and not has_scalar and not manifest.options.keys() & _OUR_RUNTIME_ONLY else _PYTHON


def max_batch_size(manifest: Manifest, batch: str | None) -> int:
    """Triton joins requests along axis 0, to any size up to this. 0 leaves the whole shape to the client."""
    if batch not in manifest.dims or manifest.profiles[-1].values:
        return 0
    sizes, shapes = manifest.dims[str(batch)], [t.shape for t in (*manifest.inputs, *manifest.outputs)]
    leads = all(shape[:1] == (batch,) and batch not in shape[1:] for shape in shapes)
    return sizes.max if leads and (sizes.min, sizes.step) == (1, 1) and sizes.max > 1 else 0


def write(engine: Path, batch: str | None, folder: Path, verdict: Verdict | None = None) -> str:
    """Copy an engine's folder into a model's, and return Triton's backend. `batch` holds independent samples."""
    manifest = Manifest.load(engine)
    compatibility.read_engine(engine, manifest)
    backend, version = backend_of(manifest), folder / _VERSION
    if backend == _NATIVE:
        copies = {manifest.file: version / "model.plan", manifests.FILE_NAME: folder / manifests.FILE_NAME}
    else:
        copies = {name: version / "engine" / name for name in (manifests.FILE_NAME, manifest.file, *manifest.files)}
    for name, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(engine / name, copy)
        if is_worth_linking(copy):
            link_or_keep(engine / name, copy)
    if verdict:
        manifest.with_verdict(verdict).write(copies[manifests.FILE_NAME])
    if backend == _PYTHON:
        shutil.copyfile(Path(__file__).with_name("triton_model.py"), version / "model.py")
    (folder / "config.pbtxt").write_text(config(manifest, batch), encoding="utf-8", newline="\n")
    return backend


def config(manifest: Manifest, batch: str | None) -> str:
    """It has no `name`, so Triton takes the folder's, and the folder can be renamed."""
    backend, most = backend_of(manifest), max_batch_size(manifest, batch)
    lines = [f'backend: "{backend}"', f"max_batch_size: {most}"]
    for side, tensors in (("input", manifest.inputs), ("output", manifest.outputs)):
        for tensor in tensors:
            sets_shape = backend == _NATIVE and tensor.name in manifest.profiles[-1].values
            lines += [f"{side} {{", *(f"  {line}" for line in _fields(manifest, tensor, most > 0, sets_shape)), "}"]
    profiles = ", ".join(f'"{number}"' for number in range(len(manifest.profiles)))
    placed = (
        f" profile: [{profiles}]"
        if backend == _NATIVE
        else " gpus: [0]"
        if paths.named(manifest.path).first_gpu_only
        else ""
    )
    lines.append(f"instance_group {{ kind: KIND_GPU{placed} }}")
    if backend == _NATIVE and len(manifest.profiles) > 1:  # or each profile gets the scratch memory of the largest
        lines.append(f"parameters {{ key: {_ALLOCATION} value {{ string_value: {_quoted('ON_PROFILE_CHANGE')} }} }}")
    if most:
        tuned = [size for size in manifest.dims[str(batch)].opt if size > 1]
        lines.append(f"dynamic_batching {{ preferred_batch_size: {tuned} }}" if tuned else "dynamic_batching { }")
    return "\n".join(lines) + "\n"


def _fields(manifest: Manifest, tensor: Tensor, batched: bool, sets_shape: bool) -> Iterator[str]:
    def size(axis: int | str) -> int:
        if isinstance(axis, int):
            return axis
        sizes = manifest.dims.get(axis)
        return sizes.min if sizes and sizes.min == sizes.max else -1

    dims = [size(axis) for axis in tensor.shape[batched:]]
    yield f"name: {_quoted(tensor.name)}"
    yield f"data_type: TYPE_{_TYPES.get(tensor.dtype, tensor.dtype.upper())}"
    yield f"dims: {dims or [1]}"  # Triton has no tensor without axes
    if batched and not dims:
        yield "reshape { }"
    if sets_shape:
        yield "is_shape_tensor: true"


def _quoted(text: str) -> str:
    """Write a string of protobuf's text format."""
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode()) + '"'
