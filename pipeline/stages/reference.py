"""Record the source model's outputs, on the samples and at the ends of the range."""

from __future__ import annotations

from pipeline.data.interface import Interface
from pipeline.stages import command
from pipeline.stages.job import Job, planned


def run(job: Job) -> None:
    from pipeline.data.feeds import Dataset
    from pipeline.steps.reference import record_reference

    settings, interface = job.key.settings, Interface.load(job.input("save"))
    ranges, data, profiles = job.ranges(interface), Dataset(planned(settings.data)), settings.profiles or ()
    record_reference(job.name, job.snapshot(), data, interface, ranges, job.output, settings.preprocess, profiles)


if __name__ == "__main__":
    command.main("reference", __doc__)
