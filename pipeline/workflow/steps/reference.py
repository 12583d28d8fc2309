"""Record the source model's outputs, on the samples and at the ends of each dynamic axis's range."""

from __future__ import annotations

from pipeline.checks import reference
from pipeline.console import say
from pipeline.data import probing, raw, texts
from pipeline.data.batches import samples, without_repeats
from pipeline.data.interface import Interface
from pipeline.data.ranges import resolve, stated_profiles
from pipeline.data.store import ReferenceFacts
from pipeline.errors import ShapeError
from pipeline.workflow.job import Job
from pipeline.workflow.key import planned


def run(job: Job) -> None:
    """For `cases`, the key has an engine's own settings, which change the inputs and outputs that it is checked on."""
    settings, interface = job.key.settings, Interface.load(job.input("save"))
    ranges = resolve(interface, planned(settings.data).dims, settings.engine_dims or {})
    run, data = without_repeats(job.snapshot().run), job.dataset().without(interface.constants)

    def record() -> ReferenceFacts:
        stated = stated_profiles(interface, ranges, settings.profiles or ())
        return reference.record(run, data, interface, ranges, settings.preprocess, job.output, stated, settings.nms)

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
    task = interface.task.get("name")
    if task and job.key.stage == "reference" and (given := raw.of(data.settings, task)):
        raw.write(given, job.output / raw.FOLDER, "text" if texts.is_text(given[0]) else raw.kind_of(given))
    covered = "".join(f", {axis} {sizes}" for axis, sizes in ranges.items())
    accuracy = "" if facts.accuracy is None else f", accuracy {facts.accuracy:.2%}"
    covered += f", {facts.steps} steps with its state fed back" * bool(facts.steps)
    say(f"{job.name}: {facts.samples} samples{covered}{accuracy}.")
