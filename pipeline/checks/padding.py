"""Find the axes that the runtime may pad: zeros there must change no result, and make mixed lengths faster."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from pipeline.checks import timing
from pipeline.checks.comparator import Comparator, Findings, Run, attempt
from pipeline.data import batches
from pipeline.data.batches import Batch
from pipeline.data.ranges import between
from pipeline.results import PaddingResult
from pipeline.runtime.manifest import Array, Arrays, Manifest
from pipeline.runtime.padding import Padding

_BATCHES = 3
_SPREAD, _ROUNDING = 2, 1e-5  # other kernels round differently, so the error may be this many times the engine's own


def check(run: Run, manifest: Manifest, comparator: Comparator, error: float, timed: bool) -> dict[str, PaddingResult]:
    """Try each dynamic axis but the batch. `error` is the worst that `run` has without padding."""
    reference, found = comparator.reference, {}
    if any(sizes.equals for sizes in manifest.dims.values()):
        return {}
    for axis in (axis for axis in manifest.dims if axis != reference.interface.batch):
        padding = Padding(manifest, [axis])
        short = [batch for batch in reference.batches(most_samples=1) if padding.lengths(batch.inputs)]
        if not short:
            continue
        chosen = [*short[: _BATCHES - 1], *short[_BATCHES - 1 :][-1:]]
        if not all(_is_ignored(run, padding, batch, comparator, error) for batch in chosen):
            found[axis] = PaddingResult(same_result=False)
            continue
        speedup = _speedup(run, padding, axis, short[-1].inputs, comparator) if timed else None
        found[axis] = PaddingResult(same_result=True, speedup=speedup, by_default=(speedup or 0) > timing.CLEAR_GAIN)
    return found


def _is_ignored(run: Run, padding: Padding, batch: Batch, comparator: Comparator, error: float) -> bool:
    """Zeros alone prove little: a maximum ignores them on most samples. So noise must be ignored there too."""
    lengths = padding.lengths(batch.inputs)
    zeros = padding.pad(batch.inputs, lengths)
    for feed in (zeros, {name: _with_noise(zeros[name], array) for name, array in batch.inputs.items()}):
        if (outputs := attempt(run, feed, "", findings := Findings())) is not None:
            comparator.check_same(padding.cut(outputs, lengths), batch.outputs, "", findings)
        if findings.problems or (findings.error or 0) > _SPREAD * error + _ROUNDING:
            return False
    return True


def _with_noise(padded: Array, true: Array) -> Array:
    """An input of zeros and ones is taken for a mask, and keeps its zeros."""
    if padded.shape == true.shape or np.isin(true, (0, 1)).all():
        return padded
    random = np.random.default_rng(0)
    if true.dtype.kind == "f":
        noise = 2 * np.abs(true[np.isfinite(true)]).max(initial=1) * random.uniform(-1, 1, padded.shape)
    else:
        noise = random.integers(true.min(), true.max(), padded.shape, endpoint=True)  # so that ids stay valid
    filled: Array = noise.astype(padded.dtype)
    filled[tuple(map(slice, true.shape))] = true
    return filled


def _speedup(run: Run, padding: Padding, axis: str, sample: Arrays, comparator: Comparator) -> float | None:
    """Time a stream of a short, a middling and a long input. The worse of the first and last `opt` shapes counts."""
    reference, ranges = comparator.reference, comparator.reference.ranges
    own, speedups = ranges[axis], []
    lengths = {own.min, between(own), own.max - own.step}.difference(own.buckets)
    if len(lengths) < 2:
        return None

    def padded(feed: Mapping[str, Array]) -> Arrays:
        true = padding.lengths(feed)
        return padding.cut(run(padding.pad(feed, true)), true)

    def stream(call: Run, feeds: list[Arrays]) -> None:
        for feed in feeds:
            call(feed)

    for point in {tuple((name, r.opt[end]) for name, r in ranges.items() if name != axis) for end in (0, -1)}:
        feeds = [batches.resize(sample, reference.interface, {**dict(point), axis: n}) for n in sorted(lengths)]
        speedups.append(timing.speedup(functools.partial(stream, padded, feeds), functools.partial(stream, run, feeds)))
    return min(speedups)
