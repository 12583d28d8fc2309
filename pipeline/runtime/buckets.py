"""Pad an axis up to the next tuned size, so that a stream of mixed lengths meets only a few shapes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.errors import InputError, suggest
from pipeline.runtime.engine import Engine
from pipeline.runtime.manifest import Arrays


class Buckets:
    """Call it like the engine, with NumPy arrays. Outputs are cut back to the true length.

    Padding leaves results unchanged only if the model ignores it, as it does under an attention mask of zeros.
    `fill` gives the value to pad an input with, where that is not 0.
    """

    def __init__(self, engine: Engine, axis: str, fill: Mapping[str, float] | None = None) -> None:
        manifest = engine.manifest
        if axis not in manifest.dims:
            raise InputError(f"Engine '{manifest.name}' has no dynamic axis '{axis}'. {suggest(axis, manifest.dims)}")
        self._engine, self._axis, self._fill = engine, axis, dict(fill or {})
        self._inputs = [tensor for tensor in manifest.inputs if axis in tensor.shape]
        self._sizes = sorted({*manifest.dims[axis].opt, manifest.dims[axis].max})
        names = [tensor.name for tensor in self._inputs]
        for name in self._fill.keys() - names:
            raise InputError(f"`fill` names '{name}', which has no axis '{axis}'. {suggest(name, names)}")

    def __call__(self, feed: Mapping[str, Any]) -> Arrays:
        shapes = [(tensor, np.shape(feed.get(tensor.name, ()))) for tensor in self._inputs]
        lengths = {n for t, shape in shapes for axis, n in zip(t.shape, shape, strict=False) if axis == self._axis}
        if len(lengths) != 1 or any(len(tensor.shape) != len(shape) for tensor, shape in shapes):
            return self._engine(feed)  # which says what is wrong
        length = lengths.pop()
        extra = next((size for size in self._sizes if size >= length), length) - length
        padded = dict(feed)
        for tensor, shape in shapes if extra else ():
            array = np.asarray(feed[tensor.name])
            wider = [n + extra * (axis == self._axis) for axis, n in zip(tensor.shape, shape, strict=True)]
            padded[tensor.name] = np.full(wider, self._fill.get(tensor.name, 0), array.dtype)
            padded[tensor.name][tuple(map(slice, shape))] = array
        outputs = self._engine(padded)
        return {
            tensor.name: outputs[tensor.name][
                (*(slice(length if a == self._axis else None) for a in tensor.shape), ...)
            ]
            for tensor in self._engine.manifest.outputs
        }
