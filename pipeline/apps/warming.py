"""Load an application's engine with a CUDA graph for every shape that it takes, where those are few.

A decoder meets another shape in each step, and a change of shape can take longer than PyTorch's whole step.
"""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import Any

from pipeline.runtime import Engine
from pipeline.runtime.context_pool import PROMOTE_AFTER
from pipeline.runtime.engine import Where
from pipeline.runtime.manifest import Arrays, Manifest, related

_MOST_SHAPES, _MOST_BYTES = 128, 256 << 20  # each has buffers of its own


def untuned_feeds(manifest: Manifest) -> list[Arrays]:
    """Return zeros of each shape that has no profile of its own and is not padded, or none if there are too many."""
    sizes = {
        axis: own.buckets if axis in manifest.findings.padded_axes else range(own.min, own.max + 1, own.step)
        for axis, own in manifest.dims.items()
        if not own.equals
    }
    if manifest.profiles[0].values or math.prod(map(len, sizes.values())) > _MOST_SHAPES:
        return []
    points = (related(manifest.dims, dict(zip(sizes, own, strict=True))) for own in itertools.product(*sizes.values()))
    tuned = [{name: own.opt for name, own in each.shapes.items()} for each in manifest.profiles if each.exact]
    feeds = [
        {tensor.name: tensor.zeros(tensor.at(point)) for tensor in manifest.inputs}
        for point in points
        if all(point[axis] in own for axis, own in manifest.dims.items())
        and {tensor.name: tensor.at(point) for tensor in manifest.inputs} not in tuned
    ]
    return feeds if sum(array.nbytes for feed in feeds for array in feed.values()) <= _MOST_BYTES else []


def load(folder: Path, device: Where, **options: Any) -> Engine:
    feeds = untuned_feeds(Manifest.load(folder))
    options = {"max_graphs": len(feeds), **options} if feeds else options
    engine = Engine.load(folder, device, **options)
    if engine.device:
        engine.warm_up()
        for feed in map(engine.to_device, feeds[: options.get("max_graphs")]):
            for _ in range(PROMOTE_AFTER):
                engine(feed)
    return engine
