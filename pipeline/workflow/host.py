"""What a machine offers: libraries, a GPU, and a TensorRT that can build."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import TypeVar

from pipeline import backends, paths, registry
from pipeline.config.build import BuildSettings
from pipeline.config.engine import EngineSettings
from pipeline.config.precision import QUANTIZED
from pipeline.console import is_set
from pipeline.dependencies.libraries import Libraries
from pipeline.dependencies.memo import Memo
from pipeline.errors import BadSetting
from pipeline.files import hash_json, visible_files
from pipeline.runtime.manifest import Gpu
from pipeline.user.modules import PIPELINE
from pipeline.workflow import support

B = TypeVar("B", bound=BuildSettings)
_PROBE = (
    "import sys; from pipeline.console import run_command; from pipeline.runtime import trt;"
    "run_command(lambda: trt.load(sys.argv[1]).create_builder())"
)


class Host:
    def __init__(self, memo: Memo) -> None:
        self.memo, self.root = memo, memo.root
        self.libraries = Libraries(memo)
        self.frozen = is_set("TRT_PIPELINE_FROZEN")

    @classmethod
    def without_project(cls) -> Host:
        """Describe this machine for work in the current folder. Slow findings are kept in the user's cache."""
        host = cls(memo := Memo.in_user_cache())
        with contextlib.suppress(OSError):  # the folder may be read-only
            memo.save()
        return host

    def version(self, library: str) -> str | None:
        return self.libraries.version(library)

    @functools.cached_property
    def gpu(self) -> Gpu | None:
        try:
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        except OSError:
            return None  # with no driver, its bindings need not be imported
        from pipeline.runtime import cuda

        return cuda.find_gpu()

    def backend(self, wanted: str) -> str:
        """Resolve `backend: auto`."""
        if wanted != registry.AUTO:
            return wanted
        specs = sorted(backends.every(), key=lambda spec: spec.is_last_resort(self.version(spec.module) or "99"))
        usable = (spec.name for spec in specs if self.can_run(spec.name) and not self.cannot_build(spec.name))
        return next(usable, list(registry.BACKENDS)[-1])

    def can_run(self, backend: str) -> bool:
        """Whether this machine has a GPU, and a release of the backend that supports it."""
        version = self.version((spec := backends.named(backend)).module)
        return bool(version and self.gpu and spec.runs_on(version, self.gpu.compute_capability))

    def refusal(self, engine: EngineSettings) -> BadSetting | None:
        """Return the fault in asking this machine for an engine. The backend must have been chosen."""
        in_use = (module := backends.named(engine.backend).module) in paths.named(engine.path).libraries(engine.backend)
        return support.refusal(engine, engine.backend, self.gpu, self.version(module) if in_use else None)

    def with_backend(self, settings: B) -> B:
        """Return the settings with the backend that this machine would build with."""
        chosen = self.backend(paths.named(settings.path).backend(settings.backend, self))
        return settings.model_copy(update={"backend": chosen})

    def redoes(self, engine: EngineSettings) -> bool:
        """Whether this machine converts and builds an engine again if it fails, or takes another's as it is."""
        cannot_convert = self.frozen or (engine.precision in QUANTIZED and not self.version("modelopt"))
        return not (cannot_convert or self.obstacle(engine, engine.precision))

    def with_repair(self, engine: EngineSettings) -> EngineSettings:
        """`repair: auto` is `cpu` where no engine can be tried."""
        on_cpu = engine.repair == "auto" and not (self.gpu and self.redoes(engine))
        return engine.model_copy(update={"repair": "cpu"}) if on_cpu else engine

    def obstacle(self, settings: BuildSettings, precision: str, repairs_engines: bool = False) -> str | None:
        """Return why an engine cannot be made here, if it cannot. The backend must have been chosen."""
        path, module = paths.named(settings.path), backends.named(settings.backend).module
        missing = path.missing_tool(settings, self)
        if missing or module not in path.libraries(settings.backend):
            return missing
        need = path.why_gpu(settings, precision, self.version(module))
        if repairs_engines:
            need = need or "`repair: engine` scores engines on a GPU"
        no_gpu = f"{need}, and this machine has none" if need and not self.gpu else None
        return self.cannot_build(settings.backend) or no_gpu

    def cannot_build(self, backend: str) -> str | None:
        """Return why a backend cannot build here, if it cannot."""
        spec = backends.named(backend)
        if not (version := self.version(spec.module)):
            return f"{spec.title} is not installed ({spec.install_command()})"
        if spec.portable:
            return None
        if not self.gpu:
            return f"{spec.title} builds only on a GPU, and this machine has none (`backend: rtx` needs none)"
        return self._builder_fault(backend, version)

    def _builder_fault(self, backend: str, version: str) -> str | None:
        # Only success is remembered, so that a repaired install takes effect at once.
        subject, state = f"{backend} works", [version, str(self.gpu), sys.executable, os.environ.get("LD_LIBRARY_PATH")]
        known = self.memo.peek(subject)
        problem = None if known and known[0] == state else _probe(backend)
        return problem or self.memo.recall(subject, state, lambda: None)


@dataclass(frozen=True)
class Description:
    """What a fleet worker reports of its machine."""

    gpu: Gpu | None
    libraries: dict[str, str]
    backend_faults: dict[str, str | None]
    code: str  # a hash of trt-pipeline itself


class RemoteHost(Host):
    """Another machine, to plan for from here."""

    def __init__(self, memo: Memo, found: Description) -> None:
        super().__init__(memo)
        self._found, self.gpu, self.libraries = found, found.gpu, Libraries(memo, found.libraries)

    def _builder_fault(self, backend: str, version: str) -> str | None:
        return self._found.backend_faults.get(backend)


def describe(memo: Memo) -> Description:
    host = Host(memo)
    code = hash_json([memo.digest(file, as_code=True) for file in visible_files(PIPELINE) if file.suffix == ".py"])
    faults = {name: host.cannot_build(name) for name in registry.BACKENDS}
    return Description(host.gpu, host.libraries.versions, faults, code)


@functools.cache
def usable_backend(wanted: str) -> str:
    """Choose a backend as `plan` does, outside any project."""
    return Host.without_project().backend(wanted)


@functools.cache
def _probe(backend: str) -> str | None:
    """Start the builder in another process, since a broken install can crash on import."""
    command = [sys.executable, "-c", _PROBE, backend]
    result = subprocess.run(command, cwd=PIPELINE.parent, capture_output=True, text=True, check=False)
    last = result.stderr.strip().rpartition("error: ")[2] or f"it ends with code {result.returncode}"
    return f"{backends.named(backend).title} does not start: {last}" if result.returncode else None
