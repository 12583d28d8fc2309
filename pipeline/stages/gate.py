"""Fail the run if any engine has failed."""

from pipeline.files import write_json
from pipeline.report import gate, metrics
from pipeline.stages import command
from pipeline.stages.job import Job, planned


def run(job: Job) -> None:
    settings = planned(job.key.settings.gate)
    engines = metrics.read_current(job.layout.metrics, planned(job.key.settings.plan))
    gate.enforce(engines, settings, planned(metrics.read(job.layout.metrics)).baseline)
    engines = metrics.of_target(engines, settings.target)
    write_json(job.output / "gate.json", {name: entry.status for name, entry in engines.items()})


if __name__ == "__main__":
    command.main("gate", __doc__)
