"""Simplify the exported graph, and check it against the source model across the range."""

from __future__ import annotations

from pipeline.stages import command
from pipeline.stages.job import Job


def run(job: Job) -> None:
    from pipeline.data.store import Reference
    from pipeline.graph import files
    from pipeline.steps.simplify import simplify

    exported, reference = job.input("export") / files.MODEL, Reference(job.input("reference"))
    job.save_result(simplify(job.name, exported, reference, job.output, job.key.settings.skip_rewrites or ()))


if __name__ == "__main__":
    command.main("simplify", __doc__)
