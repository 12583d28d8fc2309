"""The protocol of a backend. docs/support.md says how each fact is known."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

Release = tuple[int, ...]
ContextFactory = Callable[[], Any]


def release(version: str) -> Release:
    """Return the major and minor number of a version or a compute capability."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@dataclass(frozen=True)
class Parser:
    """How one release reads ONNX."""

    rewrites: tuple[str, ...] = ()  # those of `registry.REWRITES` that it needs, in order
    faster: tuple[str, ...] = ()  # those that have made every fp16 model faster that they fit
    newest_opset: int | None = None  # it takes later ones too, and silently ignores what they have added
    ignored_attributes: Mapping[str, str] = field(default_factory=dict)  # by operator
    unlisted_operators: tuple[str, ...] = ()  # it takes these, and says that it does not


class BackendSpec(Protocol):
    """One flavour of TensorRT, across its releases. In each method, `api` is its imported module."""

    name: str
    title: str
    module: str
    lean_module: str | None = None  # a runtime without a builder, which loads version-compatible engines
    torch_tensorrt_package: str
    oldest: Release
    own_options: tuple[str, ...]  # the `build:` options that other backends lack
    portable: bool  # it builds without a GPU, and an engine runs on any GPU that the release supports
    times_tactics: bool  # its builder times kernels, so it has a timing cache and needs the GPU to itself
    compiles_at_run_time: bool  # it compiles kernels for each new shape
    has_plugin_layers: bool
    served_by_triton: bool  # Triton's own TensorRT backend loads its engines
    unsupported_operators: tuple[str, ...] = ()  # its parser may accept these, and its builder fails on them

    def install_command(self, version: str | None = None) -> str:
        return f"pip install {self.module.replace('_', '-')}" + (f"=={version}" if version else "")

    def least_compute_capability(self, version: str) -> Release: ...

    def runs_on(self, version: str, compute_capability: str) -> bool:
        return release(compute_capability) >= self.least_compute_capability(version)

    def takes_many_profiles(self, version: str) -> bool:
        return True

    def is_last_resort(self, version: str) -> bool:
        """Whether `backend: auto` takes this release only where no other backend can run."""
        return False

    def lacks(self, version: str) -> Mapping[str, str]:
        """Return the precisions and `build:` options that only later releases have, each with the first that does."""
        return {}

    def parser(self, version: str) -> Parser:
        return Parser()

    def why_gpu(self, precision: str, options: Mapping[str, object], version: str | None) -> str | None:
        """Return why a build with these `build:` options needs a GPU, or None if it needs none."""

    def why_no_int8_convolutions(self, version: str) -> str | None:
        return None

    def ignores_tf32_flag(self, version: str) -> bool:
        """Whether it has been seen to use TF32 with the flag cleared."""
        return False

    def default_aux_streams(self, version: str) -> int | None:
        """Return a limit on auxiliary streams, where the release's own choice gives wrong results."""
        return None

    def register_plugins(self, api: Any, logger: Any) -> None:
        """Register the plugins that ship with the library."""
        return None

    def context_factory(self, api: Any, engine: Any) -> tuple[ContextFactory, Any]:
        """Return a factory of execution contexts that own no scratch memory, and their kernel cache or None."""

    def unsupported_gpu_advice(self, error: str, compute_capability: str) -> str | None:
        """If a logged error means that the library does not support this GPU, return what to install instead."""
        return None
