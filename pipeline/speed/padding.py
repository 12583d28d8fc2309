"""Find the axes that the runtime may pad: zeros there must change no result, and make mixed lengths faster."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.checks.comparator import Comparator, Run, attempt
from pipeline.checks.findings import Findings
from pipeline.checks.measures import Measures, measure, new_nonfinite
from pipeline.data import batches
from pipeline.data.batches import Batch
from pipeline.data.ranges import between
from pipeline.results import PaddingResult
from pipeline.runtime.manifest import Array, Arrays, Manifest
from pipeline.runtime.padding import Padding
from pipeline.speed import timing

_BATCHES = 3
_SPREAD, _ROUNDING = 2, 1e-5  # other kernels round differently, so the error may be this many times the engine's own


def check(run: Run, manifest: Manifest, comparator: Comparator, own: Findings, timed: bool) -> dict[str, PaddingResult]:
    """Try each dynamic axis but the batch. `own` has the errors of `run` without padding."""
    reference, found = comparator.reference, {}
    if manifest.state or any(sizes.equals for sizes in manifest.dims.values()):
        return {}
    for axis in (axis for axis in manifest.dims if axis != reference.interface.batch):
        padding = Padding(manifest, [axis])
        short = [batch for batch in reference.batches(most_samples=1) if padding.lengths(batch.inputs)]
        if not short:
            continue
        chosen = [*short[: _BATCHES - 1], *short[_BATCHES - 1 :][-1:]]
        # A batch at the range's end repeats its samples along the axis, so its mask turns back and forth.
        masks = _masks(manifest, axis, list(itertools.islice(reference.sample_batches(), _BATCHES)))
        feeds = [batch.inputs for batch in chosen]
        if not all(masks[name].all() for name in masks):  # samples that end in padding already would hide its effect
            feeds += [feed | {name: np.ones_like(feed[name]) for name in masks if masks[name].any()} for feed in feeds]
        if not all(_is_ignored(run, padding, feed, masks, comparator, own) for feed in feeds):
            found[axis] = PaddingResult(same_result=False)
            continue
        speedup = _speedup(run, padding, axis, short[-1].inputs, comparator) if timed else None
        found[axis] = PaddingResult(same_result=True, speedup=speedup, by_default=(speedup or 0) > timing.CLEAR_GAIN)
    return found


def _masks(manifest: Manifest, axis: str, chosen: Sequence[Batch]) -> Arrays:
    """Return all values of each mask: an input of zeros and ones that never turns back, beside another input."""
    along = {tensor.name: tensor.shape.index(axis) for tensor in manifest.inputs if axis in tensor.shape}

    def is_mask(array: Array, position: int) -> bool:
        turns = np.count_nonzero(np.diff(array.astype(float), axis=position), axis=position)
        return bool(np.isin(array, (0, 1)).all() and np.all(turns <= 1))

    names = [name for name, position in along.items() if all(is_mask(b.inputs[name], position) for b in chosen)]
    return {n: np.concatenate([b.inputs[n].ravel() for b in chosen]) for n in names if len(names) < len(along)}


def _is_ignored(run: Run, padding: Padding, feed: Arrays, masks: Arrays, comparator: Comparator, own: Findings) -> bool:
    """Zeros alone prove little: a maximum ignores them on most samples. So noise must be ignored there too.

    Every output is compared value by value, whatever a `compare` function would look at.
    """
    lengths, facts = padding.lengths(feed), comparator.reference.facts.outputs
    zeros = padding.pad(feed, lengths)
    noisy = {name: zeros[name] if name in masks else _with_noise(zeros[name], array) for name, array in feed.items()}
    wanted = attempt(run, feed, "", Findings())
    for padded in (zeros, noisy):
        if wanted is None or (outputs := attempt(run, padded, "", Findings())) is None:
            return False
        for name, got in padding.cut(outputs, lengths).items():
            usual = own.outputs.get(name, Measures()).error
            most = min(_SPREAD * usual + _ROUNDING, comparator.tolerances.limit(name))
            if got.shape != wanted[name].shape or new_nonfinite(got, wanted[name]):
                return False
            if measure(got, wanted[name], facts[name]).error > most:
                return False
    return True


def _with_noise(padded: Array, true: Array) -> Array:
    if padded.shape == true.shape or not true.size:
        return padded
    random = np.random.default_rng(0)
    if true.dtype.kind == "f":
        noise = 2 * np.abs(true[np.isfinite(true)]).max(initial=1) * random.uniform(-1, 1, padded.shape)
    else:
        noise = random.integers(int(true.min()), int(true.max()), padded.shape, endpoint=True)  # so that ids stay valid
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
