"""The protocol of a path. Nothing here imports a framework or NumPy, so `plan` can ask on any machine."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from pipeline import backends
from pipeline.config.build import Build, BuildSettings
from pipeline.config.engine import EngineSettings
from pipeline.config.model import ModelSettings
from pipeline.config.precision import Pins
from pipeline.errors import BadSetting
from pipeline.results import BuildResult
from pipeline.runtime.manifest import Gpu
from pipeline.sources.base import Snapshot

if TYPE_CHECKING:
    from pipeline.checks.comparator import Comparator
    from pipeline.paths.build_spec import BuildSpec


class Machine(Protocol):
    """What a path may ask about the machine that would build."""

    @property
    def root(self) -> Path:
        """The folder that paths in the settings start from."""

    @property
    def gpu(self) -> Gpu | None: ...

    def version(self, library: str) -> str | None:
        """Return the installed version of a module, or of a package with a hyphen in its name."""


@dataclass(frozen=True)
class BuildInputs:
    """What the earlier steps have made. A path reads only the parts that it declares."""

    saved: Path  # the output of `save`
    graph: Path  # the output of `precision`, if the path `uses_onnx`
    model: Callable[[], Snapshot]  # if the path `uses_source`
    comparator: Callable[[], Comparator]  # if the engine has `build.tune`


class PathSpec(Protocol):
    name: str
    framework: str | None = None  # the only one whose models it takes
    uses_onnx: bool = False  # it needs `export`, `simplify` and `precision`
    uses_source: bool = False  # its build loads the source model
    portable: bool = False  # it writes a plain engine, which is as portable as the backend's are
    precisions: tuple[str, ...]
    options: frozenset[str] = frozenset(Build.model_fields)  # the `build:` options that it can apply
    takes_plugins: bool = False
    first_gpu_only: bool = False  # its engines load on device 0 alone
    own_settings: tuple[str, ...] = ()  # the engine settings that only this path reads
    validate_again_after_jit: bool = False  # a backend's run-time compilation goes on in the background

    @property
    def work(self) -> str:
        """The module that builds its engines."""
        return f"{type(self).__module__}.building"

    def check(self, engine: EngineSettings, model: ModelSettings) -> None:
        """Raise `BadSetting` for settings that this path cannot meet on any machine."""
        if self.framework not in (None, model.framework):
            problem = f"{self.name} takes {self.framework} models, and this one is {model.framework}. Use onnx."
            raise BadSetting(("path",), problem)
        if engine.precision not in self.precisions:
            able = f"`path: {self.name}` builds {', '.join(self.precisions)}."
            raise BadSetting(("precision",), f"{able} Only `path: onnx` builds {engine.precision}.")
        need_a_graph = {
            "preprocess": engine.preprocess is not None,
            "postprocess": engine.postprocess.nms is not None,
            "io": engine.io != "fp32",
            "keep_fp32": engine.keep_fp32 != Pins(),
            "repair": engine.repair == "engine",
        }
        refused: list[tuple[str, ...]] = [(key,) for key, used in need_a_graph.items() if used and not self.uses_onnx]
        refused += [("plugins",)] if engine.plugins and not self.takes_plugins else []
        refused += [("build", o) for o in sorted(engine.build.model_dump(exclude_defaults=True).keys() - self.options)]
        if refused:
            raise BadSetting(refused[0], f"`path: {self.name}` cannot do this. Remove it, or use `path: onnx`.")

    def backend(self, wanted: str, machine: Machine) -> str:
        """Return the backend that it builds with, or `auto` to leave the choice to the machine."""
        return wanted

    def libraries(self, backend: str) -> list[str]:
        """Return the modules of this interpreter that build and run an engine."""
        return [backends.named(backend).module]

    def functions(self, settings: BuildSettings) -> dict[str, str]:
        """Return the user's functions that the build calls, by setting."""
        return {}

    def external_version(self, settings: BuildSettings, machine: Machine) -> str | None:
        """For a path that builds in another interpreter, return the version of its framework there."""
        return None

    def why_gpu(self, settings: BuildSettings, precision: str, version: str | None) -> str | None:
        """Return why the build needs a GPU, if it does. `version` is the backend's."""
        if settings.build.tune:
            return "`build.tune` times candidates on a GPU"
        return backends.named(settings.backend).why_gpu(precision, dict(settings.build), version)

    def missing_tool(self, settings: BuildSettings, machine: Machine) -> str | None:
        """Return what the machine lacks for this path, apart from the backend and a GPU."""
        return None

    def build(self, spec: BuildSpec, inputs: BuildInputs, folder: Path) -> BuildResult:
        """Write the engine and its manifest."""
        result: BuildResult = importlib.import_module(self.work).build(spec, inputs, folder)
        return result
