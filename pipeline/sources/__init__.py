"""One package per framework. Its `SPEC` declares it without importing it, and its `source` module does the work."""

from __future__ import annotations

from typing import cast

from pipeline import registry
from pipeline.sources.base import SourceSpec


def named(framework: str) -> SourceSpec:
    return cast(SourceSpec, registry.spec_in(__name__, framework))


def every() -> list[SourceSpec]:
    return list(map(named, registry.SOURCES))
