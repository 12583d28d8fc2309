"""Gather what is installed, and whether it loads."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from pipeline.doctor import probe

# What is imported, by title: its module, its package, and its use. One with no use is needed always.
LIBRARIES = {
    "TensorRT": ("tensorrt", "tensorrt", "engines for data-centre GPUs and Jetson"),
    "TensorRT-RTX": ("tensorrt_rtx", "tensorrt-rtx", "portable engines, built with no GPU"),
    "CUDA bindings": ("cuda.bindings.driver", "cuda-bindings", None),
    "ONNX": ("onnx", "onnx", None),
    "ONNX Runtime": ("onnxruntime", "onnxruntime", None),
    "onnxsim": ("onnxsim", "onnxsim", None),
    "DVC": ("dvc.repo", "dvc", None),
    "ModelOpt": ("modelopt.onnx.quantization", "nvidia-modelopt", "int8 and fp8"),
    "PyTorch": ("torch", "torch", "PyTorch models"),
    "TensorFlow": ("tensorflow", "tensorflow", "TensorFlow models"),
    "tf2onnx": ("tf2onnx", "tf2onnx", "TensorFlow models"),
    "Transformers": ("transformers", "transformers", "hf:// models"),
    "Torch-TensorRT": ("torch_tensorrt", "torch-tensorrt", "path: torch-tensorrt"),
    "PyCUDA": ("pycuda.driver", "pycuda", "passing PyCUDA arrays"),
    "NVTX": ("nvtx", "nvtx", "ranges in Nsight"),
    "Ray": ("ray", "ray", "trt-pipeline fleet"),
}


@dataclass(frozen=True)
class Library:
    package: str
    use: str | None = None
    installed: bool = False
    version: str | None = None
    error: str | None = None
    cuda: str | None = None  # that it was built for, where it says so

    @property
    def works(self) -> bool:
        return self.installed and not self.error


@dataclass(frozen=True)
class MachineFacts:
    python: str
    platform: str
    jetson: bool = False
    prefix: str = ""
    prefix_on_path: str | None = None  # of the `python` that DVC would run
    driver: dict[str, Any] = field(default_factory=dict)  # version, cuda, gpus and error; empty with no driver
    cuda_header: str | None = None
    libraries: dict[str, Library] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    foreign_wheels: dict[str, str] = field(default_factory=dict)  # the Python that each was built for


def gather() -> MachineFacts:
    installed = {
        re.sub(r"[-_.]+", "-", d.metadata["Name"] or "").lower(): d for d in reversed([*metadata.distributions()])
    }
    packages = {name: distribution.version for name, distribution in sorted(installed.items())}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        driver = pool.submit(_driver)
        libraries = dict(
            zip(LIBRARIES, pool.map(lambda row: _library(packages, *row), LIBRARIES.values()), strict=True)
        )
    python = shutil.which("python")
    return MachineFacts(
        python=platform.python_version(),
        platform=f"{sys.platform}-{platform.machine().lower()}",
        jetson=Path("/etc/nv_tegra_release").exists(),
        prefix=sys.prefix,
        prefix_on_path=_output(python, "-c", "import sys; print(sys.prefix)") if python else None,
        driver=driver.result(),
        cuda_header=_cuda_header(),
        libraries=libraries,
        packages=packages,
        foreign_wheels={name: tag for name, d in installed.items() if (tag := _other_python(d.read_text("WHEEL")))},
    )


def _output(*command: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    return None


def _driver() -> dict[str, Any]:
    found = probe.ask(probe.__name__, "driver")
    versions = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader") if found else None
    return found | ({"version": versions.splitlines()[0]} if versions else {})


def _library(packages: dict[str, str], module: str, package: str, use: str | None) -> Library:
    if not importlib.util.find_spec(module.partition(".")[0]):
        return Library(package, use)
    found = probe.ask(probe.__name__, "library", module)
    return Library(
        package, use, True, found.get("version") or packages.get(package), found.get("error"), found.get("cuda")
    )


def _other_python(wheel: str | None) -> str | None:
    """Return the Python that a wheel is for, unless it suits this one."""
    tags = re.findall(r"^Tag: (\w+)-(\w+)-", wheel or "", re.MULTILINE)
    minors = [(int(python[3:]), abi) for python, abi in tags if re.fullmatch(r"cp3\d+", python)]
    own = sys.version_info.minor
    if len(minors) < len(tags) or not tags or any(n == own or (abi == "abi3" and n < own) for n, abi in minors):
        return None
    return f"3.{minors[0][0]}"


def _cuda_header() -> str | None:
    nvcc = shutil.which("nvcc")
    homes = [*map(os.environ.get, ("CUDA_ROOT", "CUDA_HOME", "CUDA_PATH")), nvcc and Path(nvcc).resolve().parents[1]]
    headers = [Path(home, "include", "cuda.h") for home in (*homes, "/usr/local/cuda", "/usr") if home]
    return next((str(header) for header in headers if header.is_file()), None)
