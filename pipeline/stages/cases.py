"""Record the source model's outputs for an engine with its own `dims`, profiles, `preprocess` or `postprocess`."""

from __future__ import annotations

from pipeline.stages import command, reference
from pipeline.stages.job import Job


def run(job: Job) -> None:
    reference.run(job)


if __name__ == "__main__":
    command.main("cases", __doc__)
