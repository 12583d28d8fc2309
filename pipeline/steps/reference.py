"""Record the source model's outputs, on the samples and at the ends of each dynamic axis's range."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pipeline.checks import reference
from pipeline.config.dims import Dims
from pipeline.config.engine import Nms, Preprocess
from pipeline.console import say
from pipeline.data import probing
from pipeline.data.batches import samples, without_repeats
from pipeline.data.feeds import Dataset
from pipeline.data.interface import Interface
from pipeline.data.ranges import Ranges, stated_profiles
from pipeline.data.store import Facts, Reference
from pipeline.errors import ShapeError
from pipeline.sources.base import Snapshot


def record_reference(
    name: str,
    model: Snapshot,
    data: Dataset,
    interface: Interface,
    ranges: Ranges,
    folder: Path,
    preprocess: Preprocess | None = None,
    profiles: Sequence[Dims] = (),
    nms: Nms | None = None,
) -> Reference:
    """The last three are an engine's, and change the inputs and outputs that it is checked on."""
    run = without_repeats(model.run)

    def record() -> Facts:
        stated = stated_profiles(interface, ranges, profiles)
        return reference.record(run, data, interface, ranges, preprocess, folder, stated, nms)

    try:
        facts = record()
    except ShapeError:  # perhaps at a size that we chose, between those given
        if interface.state:
            raise
        stepped = probing.with_steps(run, next(samples(data, interface, ranges, limit=1)).inputs, interface, ranges)
        if stepped == ranges:
            raise
        ranges = stepped
        facts = record()
    covered = "".join(f", {axis} {sizes}" for axis, sizes in ranges.items())
    accuracy = "" if facts.accuracy is None else f", accuracy {facts.accuracy:.2%}"
    covered += f", {facts.steps} steps with its state fed back" * bool(facts.steps)
    say(f"{name}: {facts.samples} samples{covered}{accuracy}.")
    return Reference(folder)
