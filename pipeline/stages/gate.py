"""Fail the run if any engine has failed."""

from pathlib import Path

from pipeline.files import write_json
from pipeline.project.layout import Layout
from pipeline.report import gate, metrics
from pipeline.stages import command
from pipeline.workflow.key import Key, planned


def run(key: Key, layout: Layout, output: Path) -> None:
    settings = planned(key.settings.gate)
    engines = metrics.read_current(layout.metrics, planned(key.settings.plan))
    gate.enforce(engines, settings, planned(metrics.read(layout.metrics)).baseline)
    engines = metrics.of_target(engines, settings.target)
    write_json(output / "gate.json", {name: entry.status for name, entry in engines.items()})


if __name__ == "__main__":
    command.main("gate", __doc__)
