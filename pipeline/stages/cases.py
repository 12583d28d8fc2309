"""Record the source model's outputs for an engine that has `dims` of its own, so that no other engine is touched."""

from pipeline.stages import command, reference
from pipeline.stages.job import Job


def run(job: Job) -> None:
    reference.run(job)


if __name__ == "__main__":
    command.main("cases", __doc__)
