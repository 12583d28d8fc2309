"""What each flavour of TensorRT can do. Nothing here imports one, so `plan` can ask on any machine."""

from __future__ import annotations

from typing import cast

from pipeline import registry
from pipeline.backends.base import BackendSpec, release
from pipeline.errors import EngineError

__all__ = ["BackendSpec", "every", "named", "release"]


def named(name: str) -> BackendSpec:
    if name not in registry.BACKENDS:  # as in the manifest of a later release
        raise EngineError(f"This trt-pipeline knows no backend '{name}'. Upgrade trt-pipeline.")
    return cast(BackendSpec, registry.spec_in(__name__, name))


def every() -> list[BackendSpec]:
    """Return all backends, in the order that `backend: auto` prefers them."""
    return list(map(named, registry.BACKENDS))
