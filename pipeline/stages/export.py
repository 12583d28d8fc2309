"""Export the saved model to ONNX."""

from __future__ import annotations

from pipeline.stages import command
from pipeline.stages.job import Job, planned


def run(job: Job) -> None:
    from pipeline.steps.export import export

    job.save_result(export(job.name, job.snapshot(), job.input("save"), planned(job.key.settings.export), job.output))


if __name__ == "__main__":
    command.main("export", __doc__)
