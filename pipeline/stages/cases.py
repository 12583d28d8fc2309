"""Record the source model's outputs for an engine with its own `dims` or `preprocess`, apart from other engines."""

from pipeline.config.engine import PixelSettings
from pipeline.stages import command, reference
from pipeline.stages.job import Job


def run(job: Job) -> None:
    reference.run(job, job.settings(PixelSettings).preprocess)


if __name__ == "__main__":
    command.main("cases", __doc__)
