"""Pad axes up to the next tuned size, so that a stream of mixed lengths meets only a few shapes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pipeline.runtime.manifest import Arrays, Manifest

Lengths = dict[str, int]  # the true size of each axis that is padded


class Padding:
    """`fill` gives the value to pad an input with, where that is not 0."""

    def __init__(self, manifest: Manifest, axes: Iterable[str], fill: Mapping[str, float] | None = None) -> None:
        self._manifest, self._fill = manifest, dict(fill or {})
        self._sizes = {axis: manifest.dims[axis].buckets for axis in axes}
        self._places = [
            (tensor, position, axis)
            for tensor in manifest.inputs
            for position, axis in enumerate(tensor.shape)
            if axis in self._sizes
        ]

    def lengths(self, feed: Mapping[str, Any]) -> Lengths:
        """Return the axes that lie below a tuned size. A malformed feed has none, so that the engine says why."""
        found: Lengths = {}
        for tensor, position, axis in self._places:
            shape = np.shape(feed.get(tensor.name, ()))
            if len(shape) != len(tensor.shape) or found.setdefault(str(axis), shape[position]) != shape[position]:
                return {}
        return {axis: n for axis, n in found.items() if n < self._sizes[axis][-1] and n not in self._sizes[axis]}

    def shapes(self, feed: Mapping[str, Any], lengths: Lengths) -> dict[str, list[int]]:
        """Return the new shape of each input that is padded."""
        sizes: dict[Any, int] = {axis: next(s for s in self._sizes[axis] if s > n) for axis, n in lengths.items()}
        return {
            t.name: [sizes.get(axis, size) for axis, size in zip(t.shape, np.shape(feed[t.name]), strict=True)]
            for t in self._manifest.inputs
            if not sizes.keys().isdisjoint(t.shape)
        }

    def pad(self, feed: Mapping[str, Any], lengths: Lengths) -> dict[str, Any]:
        padded = dict(feed)
        for name, wider in self.shapes(feed, lengths).items():
            padded[name] = np.full(wider, self._fill.get(name, 0), (array := np.asarray(feed[name])).dtype)
            padded[name][tuple(map(slice, array.shape))] = array
        return padded

    def cuts(self, lengths: Mapping[Any, int]) -> dict[str, tuple[slice, ...]]:
        """Return the real part of each output that is padded."""
        padded = (tensor for tensor in self._manifest.outputs if not lengths.keys().isdisjoint(tensor.shape))
        return {tensor.name: tuple(slice(lengths.get(axis)) for axis in tensor.shape) for tensor in padded}

    def cut(self, outputs: Arrays, lengths: Mapping[Any, int]) -> Arrays:
        if not lengths:
            return outputs
        return outputs | {name: np.ascontiguousarray(outputs[name][part]) for name, part in self.cuts(lengths).items()}
