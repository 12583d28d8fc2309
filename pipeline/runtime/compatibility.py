"""Decide whether an engine can run here before TensorRT sees it, and say why not in plain words."""

import hashlib
import platform
import sys
import warnings
from pathlib import Path

from pipeline.errors import EngineError
from pipeline.files import hash_file
from pipeline.runtime import cuda, trt
from pipeline.runtime.cuda import Gpu
from pipeline.runtime.manifest import Manifest, sidecar

_AGAIN = "with `dvc repro`, `optimize` or `convert`"


def this_platform() -> str:
    return f"{sys.platform}-{platform.machine().lower()}"


def _damaged(folder: Path, manifest: Manifest, name: str) -> EngineError:
    problem = "does not match the hash in its manifest: it was cut short or replaced"
    restore = "Restore it with `dvc checkout --force` or `dvc pull`, or rebuild it with `dvc repro`."
    if (own := sidecar(folder / manifest.file)).exists():
        restore = f"Convert it again; or, if another tool has built it since, delete {own}."
    return EngineError(f"{folder / name} {problem if (folder / name).is_file() else 'is missing'}. {restore}")


def check_files(folder: Path, manifest: Manifest) -> None:
    """The files beside the engine, such as a tokenizer's, must be the ones that the manifest describes."""
    for name, digest in {**dict.fromkeys(manifest.plugins), **manifest.files}.items():
        if not (folder / name).is_file() or digest != hash_file(folder / name):
            raise _damaged(folder, manifest, name)


def read_engine(folder: Path, manifest: Manifest) -> bytes:
    """Return the engine's bytes, if they and the files beside it are the ones that the manifest describes."""
    if not (file := folder / manifest.file).is_file():
        raise _damaged(folder, manifest, manifest.file)
    check_files(folder, manifest)
    if manifest.hashes.get("engine") != hashlib.sha256(content := file.read_bytes()).hexdigest():
        raise _damaged(folder, manifest, manifest.file)
    return content


def load_backend(manifest: Manifest) -> trt.Backend:
    """Import the TensorRT that built the engine, or a later one where the engine allows that."""
    built_with = manifest.toolchain.get(trt.MODULES.get(manifest.backend, ""), "0")
    if manifest.options.get("version_compatible"):
        backend = trt.load_any_tensorrt(manifest.backend)
        if trt.release(backend.version) >= trt.release(built_with):
            return backend
    else:
        backend = trt.load(manifest.backend)
    if backend.version != built_with:
        raise EngineError(
            f"Engine '{manifest.name}' was built with {trt.TITLES[backend.name]} {built_with}, and this is {backend}. "
            f"An engine runs only on the version that built it: `{trt.install_command(backend.name, built_with)}`, "
            f"or build it again here, {_AGAIN}."
        )
    return backend


def open_device(manifest: Manifest, index: int) -> cuda.Device:
    try:
        gpu = cuda.describe(index)
    except EngineError as error:
        raise EngineError(f"Engine '{manifest.name}' needs an NVIDIA GPU to run, and {error}.") from None
    check_target(manifest, gpu)
    return cuda.Device(index)


def check_target(manifest: Manifest, gpu: Gpu) -> None:
    """Refuse an engine that was built for another kind of machine."""
    target = manifest.target
    if target.gpu is None:
        return
    built_for = f"Engine '{manifest.name}' was built for {target.gpu}"
    rebuild = f"Build it again on this machine, {_AGAIN}."
    if target.platform != this_platform():
        raise EngineError(f"{built_for} on {target.platform}, and this is {this_platform()}. {rebuild}")
    level = manifest.options.get("hardware_compatibility")
    if level == "ampere_plus" and trt.release(gpu.compute_capability) >= (8, 0):
        return
    if target.compute_capability != gpu.compute_capability:
        raise EngineError(f"{built_for} (compute capability {target.compute_capability}), not {gpu}. {rebuild}")
    if target.gpu != gpu.name and not level:
        warnings.warn(f"{built_for}, and may be slower or fail on {gpu.name}. {rebuild}", stacklevel=3)


def refusal(backend: trt.Backend, manifest: Manifest, gpu: Gpu) -> EngineError:
    """Explain why TensorRT has just refused an engine."""
    cause = backend.take_errors()
    if not (advice := backend.spec.unsupported_gpu_advice(cause, gpu.compute_capability)):
        return EngineError(f"{backend} cannot load engine '{manifest.name}' on {gpu}: {cause}")
    return EngineError(
        f"{backend} does not run on {gpu}. {advice}. Then build the engine again. "
        "To build and check on the CPU alone, set CUDA_VISIBLE_DEVICES to an empty value."
    )
