"""What this machine offers: libraries, a GPU, and a TensorRT that can build."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from pipeline.files import hash_json, visible_files
from pipeline.plan import support
from pipeline.plan.layout import Layout
from pipeline.plan.libraries import Libraries
from pipeline.plan.memo import Memo
from pipeline.runtime import trt
from pipeline.user.modules import PIPELINE

_PROBE = (
    "from pipeline.errors import run_command; from pipeline.runtime import trt;"
    "run_command(lambda: trt.load('tensorrt').create_builder())"
)


class Host:
    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self.libraries = Libraries(memo)
        self.frozen = os.environ.get("TRT_PIPELINE_FROZEN", "").lower() not in ("", "0", "false", "no")

    @functools.cached_property
    def gpu(self) -> dict[str, str] | None:
        try:
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        except OSError:
            return None  # with no driver, its bindings need not be imported
        from pipeline.runtime import cuda

        found = cuda.find_gpu()
        return asdict(found) if found else None

    def torch_tensorrt_backend(self) -> str | None:
        """Return the backend of the installed Torch-TensorRT. Its two flavours share one module name."""
        if not self.libraries.version("torch_tensorrt"):
            return None
        return "rtx" if next(iter(metadata.distributions(name="torch-tensorrt-rtx")), None) else "tensorrt"

    def tf_trt_version(self, python: str) -> str | None:
        """Return the version of the TensorFlow that `path: tf-trt` would use."""
        from pipeline.runtime import tf_runner  # it imports NumPy

        return tf_runner.tensorflow_version(tf_runner.interpreter(str(self._memo.root / python)))

    def obstacle(self, settings: Mapping[str, Any]) -> str | None:
        """Return why an engine cannot be made here, if it cannot. The settings are those of a key that builds."""
        backend = settings["backend"]
        if settings["path"] == "tf-trt":
            return self._tf_trt_obstacle(settings["python"])
        need = support.why_gpu(settings, self.libraries.version(trt.MODULES[backend]))
        if settings["path"] == "torch-tensorrt" and self.gpu and self.torch_tensorrt_backend() != backend:
            package = "torch-tensorrt-rtx" if backend == "rtx" else "torch-tensorrt"
            return f"{package} is not installed (pip install {package})"
        if settings.get("repair") == "engine" and settings["precision"] != "fp32":
            need = need or "`repair: engine` scores engines on a GPU"
        return self.cannot_build(backend) or (f"{need}, and this machine has none" if need and not self.gpu else None)

    def _tf_trt_obstacle(self, python: str) -> str | None:
        version, way_out = self.tf_trt_version(python), "`make tf-trt` creates one with 2.14; `path: onnx` needs none"
        if not version:
            return f"{python} is no Python environment with TensorFlow ({way_out})"
        if trt.release(version) >= (2, 18):
            return f"{python} has TensorFlow {version}, and TF-TRT was dropped in 2.18 ({way_out})"
        return None

    def backend(self, wanted: str) -> str:
        if wanted != "auto":
            return wanted
        return "rtx" if self.cannot_build("tensorrt") else "tensorrt"

    def cannot_build(self, backend: str) -> str | None:
        """Return why a backend cannot build here, if it cannot."""
        version = self.libraries.version(trt.MODULES[backend])
        if not version:
            return f"{trt.TITLES[backend]} is not installed ({trt.install_command(backend)})"
        if backend == "rtx":
            return None
        if not self.gpu:
            return "TensorRT builds only on a GPU, and this machine has none (`backend: rtx` needs none)"
        return self._tensorrt_fault(version)

    def _tensorrt_fault(self, version: str) -> str | None:
        # Only success is remembered, so that mending a broken install takes effect at once.
        state = [version, self.gpu, sys.executable, os.environ.get("LD_LIBRARY_PATH")]
        known = self._memo.peek("tensorrt works")
        problem = None if known and known[0] == state else _probe()
        return problem or self._memo.recall("tensorrt works", state, lambda: None)


class Elsewhere(Host):
    """Another machine, to plan for from here. `describe` has run there."""

    def __init__(self, memo: Memo, found: Description) -> None:
        super().__init__(memo)
        self._found, self.gpu, self.libraries = found, found.gpu, Libraries(memo, found.libraries)

    def torch_tensorrt_backend(self) -> str | None:
        return self._found.torch_tensorrt

    def _tensorrt_fault(self, version: str) -> str | None:
        return self._found.tensorrt_fault


@dataclass(frozen=True)
class Description:
    gpu: dict[str, str] | None
    libraries: dict[str, str]
    torch_tensorrt: str | None
    tensorrt_fault: str | None
    code: str  # a hash of trt-pipeline itself


def describe(memo: Memo) -> Description:
    host = Host(memo)
    code = hash_json([memo.digest(file) for file in visible_files(PIPELINE) if file.suffix == ".py"])
    flavour = host.torch_tensorrt_backend()
    return Description(host.gpu, host.libraries.versions, flavour, host.cannot_build("tensorrt"), code)


@functools.cache
def usable_backend(wanted: str) -> str:
    """Choose a backend as `plan` does, outside any project."""
    return Host(Memo(Layout(Path.cwd()))).backend(wanted)


@functools.cache
def _probe() -> str | None:
    """Start TensorRT's builder in another process, since a broken install can crash on import."""
    result = subprocess.run(
        [sys.executable, "-c", _PROBE], cwd=PIPELINE.parent, capture_output=True, text=True, check=False
    )
    last = result.stderr.strip().rpartition("error: ")[2] or f"it ends with code {result.returncode}"
    return f"TensorRT does not start: {last}" if result.returncode else None
