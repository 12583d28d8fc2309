"""Record the source model's outputs, on the samples and at the ends of the range."""

from collections.abc import Sequence

from pipeline.checks import reference
from pipeline.config.dims import Dims
from pipeline.config.engine import Preprocess
from pipeline.config.model import DataSettings
from pipeline.console import say
from pipeline.data.interface import Interface
from pipeline.data.ranges import stated_profiles
from pipeline.stages import command, snapshot
from pipeline.stages.job import Job


def run(job: Job, preprocess: Preprocess | None = None, profiles: Sequence[Dims] = ()) -> None:
    interface = Interface.load(job.input("save"))
    ranges = job.ranges(interface)
    stated = stated_profiles(interface, ranges, profiles)
    model = snapshot.of(job)
    facts = reference.record(model.run, job.settings(DataSettings), interface, ranges, preprocess, job.output, stated)
    covered = "".join(f", {axis} {sizes}" for axis, sizes in ranges.items())
    accuracy = "" if facts.accuracy is None else f", accuracy {facts.accuracy:.2%}"
    say(f"{job.name}: {facts.samples} samples{covered}{accuracy}.")


if __name__ == "__main__":
    command.main("reference", __doc__)
