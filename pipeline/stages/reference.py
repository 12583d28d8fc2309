"""Record the source model's outputs, on the samples and at the ends of the range."""

from __future__ import annotations

from pipeline import tasks
from pipeline.data.interface import Interface
from pipeline.stages import command
from pipeline.stages.job import Job, planned


def run(job: Job) -> None:
    from pipeline.steps.reference import record_reference

    settings, interface = job.key.settings, Interface.load(job.input("save"))
    ranges, profiles = job.ranges(interface), settings.profiles or ()
    data = tasks.dataset(planned(settings.source), planned(settings.data))
    own = settings.preprocess, profiles, settings.nms
    record_reference(job.name, job.snapshot(), data, interface, ranges, job.output, *own)


if __name__ == "__main__":
    command.main("reference", __doc__)
