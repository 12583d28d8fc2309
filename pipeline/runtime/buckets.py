"""Pad an axis by choice, where validation has not shown that padding with zeros is right."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.errors import InputError, suggest
from pipeline.runtime.engine import Engine
from pipeline.runtime.manifest import Arrays
from pipeline.runtime.padding import Padding


class Buckets:
    """Call it like the engine, with NumPy arrays. Outputs are cut back to the true length.

    Padding leaves results unchanged only if the model ignores it, as it does under an attention mask of zeros.
    `fill` gives the value to pad an input with, where that is not 0.
    """

    def __init__(self, engine: Engine, axis: str, fill: Mapping[str, float] | None = None) -> None:
        manifest = engine.manifest
        if axis not in manifest.dims:
            raise InputError(f"Engine '{manifest.name}' has no dynamic axis '{axis}'. {suggest(axis, manifest.dims)}")
        self._engine, self._padding = engine, Padding(manifest, [axis], fill)
        names = [tensor.name for tensor in manifest.inputs if axis in tensor.shape]
        for name in (fill or {}).keys() - names:
            raise InputError(f"`fill` names '{name}', which has no axis '{axis}'. {suggest(name, names)}")

    def __call__(self, feed: Mapping[str, Any]) -> Arrays:
        lengths = self._padding.lengths(feed)
        return self._padding.cut(self._engine(self._padding.pad(feed, lengths)), lengths)
