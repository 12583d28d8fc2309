"""Record the source model's outputs for an engine with its own `dims`, profiles or `preprocess`."""

from pipeline.config.engine import Build, PixelSettings
from pipeline.stages import command, reference
from pipeline.stages.job import Job


def run(job: Job) -> None:
    reference.run(job, job.settings(PixelSettings).preprocess, Build(profiles=job.key.settings["profiles"]).profiles)


if __name__ == "__main__":
    command.main("cases", __doc__)
