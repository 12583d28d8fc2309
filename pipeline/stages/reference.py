"""Record the source model's outputs, on the samples and at the ends of the range."""

from pipeline import sources
from pipeline.checks import reference
from pipeline.config.engine import Preprocess
from pipeline.config.model import DataSettings, SourceSettings
from pipeline.console import say
from pipeline.data.interface import Interface
from pipeline.stages import command
from pipeline.stages.job import Job


def run(job: Job, preprocess: Preprocess | None = None) -> None:
    settings, interface = job.settings(SourceSettings), Interface.load(job.input("save"))
    ranges = job.ranges(interface)
    model = sources.named(settings.framework).restore(settings, job.input("save"), interface)
    facts = reference.record(model.run, job.settings(DataSettings), interface, ranges, preprocess, job.output)
    covered = "".join(f", {axis} {sizes}" for axis, sizes in ranges.items())
    accuracy = "" if facts.accuracy is None else f", accuracy {facts.accuracy:.2%}"
    say(f"{job.name}: {facts.samples} samples{covered}{accuracy}.")


if __name__ == "__main__":
    command.main("reference", __doc__)
