"""One package per route from a model to an engine. Its `SPEC` declares it, and its `building` module does the work."""

from __future__ import annotations

from typing import cast

from pipeline import registry
from pipeline.paths.base import PathSpec


def named(path: str) -> PathSpec:
    return cast(PathSpec, registry.spec_in(__name__, path))


def every() -> list[PathSpec]:
    return list(map(named, registry.PATHS))
