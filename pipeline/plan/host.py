"""What this machine offers: libraries, a GPU, and a TensorRT that can build."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from dataclasses import asdict

from pipeline.plan.libraries import Libraries
from pipeline.plan.memo import Memo
from pipeline.runtime import cuda, trt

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
        found = cuda.find_gpu()
        return asdict(found) if found else None

    def backend(self, wanted: str) -> str:
        if wanted != "auto":
            return wanted
        return "rtx" if self.cannot_build("tensorrt") else "tensorrt"

    def cannot_build(self, backend: str, tune: bool = False) -> str | None:
        """Return why a backend cannot build here, if it cannot."""
        version = self.libraries.version(trt.MODULES[backend])
        if not version:
            return f"{trt.TITLES[backend]} is not installed ({trt.install_command(backend)})"
        if tune and not self.gpu:
            return "`build.tune` times candidates on a GPU, and this machine has none"
        if backend == "rtx":
            return None
        if not self.gpu:
            return "TensorRT builds only on a GPU, and this machine has none (`backend: rtx` needs none)"
        # Only success is remembered, so that mending a broken install takes effect at once.
        state = [version, self.gpu, sys.executable, os.environ.get("LD_LIBRARY_PATH")]
        known = self._memo.peek("tensorrt works")
        problem = None if known and known[0] == state else _probe()
        return problem or self._memo.recall("tensorrt works", state, lambda: None)


@functools.cache
def _probe() -> str | None:
    """Start TensorRT's builder in another process, since a broken install can crash on import."""
    result = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, check=False)
    last = result.stderr.strip().rpartition("error: ")[2] or f"it ends with code {result.returncode}"
    return f"TensorRT does not start: {last}" if result.returncode else None
