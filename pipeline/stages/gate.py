"""Fail the run if any engine has failed."""

from pipeline.config.engine import Gate
from pipeline.report import gate, metrics
from pipeline.stages import command
from pipeline.stages.job import Job


def run(job: Job) -> None:
    gate.enforce(metrics.read_current(job.layout.metrics, job.key.settings["plan"]), job.settings(Gate))


if __name__ == "__main__":
    command.main("gate", __doc__)
