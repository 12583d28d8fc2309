"""Find the batches that are faster in parts, because one part then uploads while another computes."""

from __future__ import annotations

import functools

from pipeline.data.store import Reference
from pipeline.runtime import Engine, rows
from pipeline.runtime.manifest import Arrays, Manifest
from pipeline.speed import benchmark, timing

_LEAST_BYTES = 4 << 20  # a smaller upload is over too soon to be worth hiding
_PARTS = (2, 3, 4)
_ROUNDS = 15


def check(engine: Engine, manifest: Manifest, reference: Reference) -> dict[int, int]:
    """Return the size of the parts for each `opt` batch size that gains. Only `opt` sizes serve as parts."""
    if rows.obstacle(manifest):
        return {}
    tuned = manifest.dims[str(manifest.findings.independent_axis)].opt
    sizes = {whole: [part for part in tuned if whole / part in _PARTS] for whole in tuned}
    gains: dict[tuple[int, int], float] = {}

    def in_parts(feed: Arrays, size: int) -> None:
        rows.join(manifest, list(engine.map(rows.split(manifest, feed, size))))

    for batch in benchmark.tuned_batches(reference).values() if any(sizes.values()) else ():
        whole, is_large = (
            rows.count(manifest, batch.inputs),
            sum(a.nbytes for a in batch.inputs.values()) >= _LEAST_BYTES,
        )
        for part in sizes.get(whole, ()):
            ways = functools.partial(in_parts, batch.inputs, part), functools.partial(engine, batch.inputs)
            gain = timing.speedup(*ways, _ROUNDS) if is_large else 0
            gains[whole, part] = min(gain, gains.get((whole, part), gain))
    return dict(pair for pair in sorted(gains, key=gains.__getitem__) if gains[pair] > timing.CLEAR_GAIN)
