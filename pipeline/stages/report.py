"""Write metrics.json, the page, the summary and the plots to reports/, and show a table."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pipeline import results
from pipeline.files import read_json_object
from pipeline.project import repairs
from pipeline.project.layout import Layout
from pipeline.report import gate, metrics, publish, ranking, table
from pipeline.results import VERDICT, BenchmarkResult, EngineMetrics, Outcome, PlannedEngine, Record, Verdict
from pipeline.stages import command
from pipeline.workflow.key import Key, planned
from pipeline.workflow.stamps import SKIPPED


def run(key: Key, layout: Layout, output: Path, faults: Mapping[str, str] | None = None) -> None:
    """`faults` says why some engines have no verdict, which fails them."""
    engines = planned(key.settings.engines).items()
    entries = ranking.ranked({name: _entry(layout, name, engine, (faults or {}).get(name)) for name, engine in engines})
    baseline = key.settings.baseline
    refusal = gate.refusal(entries, planned(key.settings.gate), baseline)
    publish.write(output, entries, baseline=baseline, refusal=refusal)
    metrics.write(layout.metrics, planned(key.settings.plan), entries, baseline, refusal)
    for name in entries.keys() - (faults or {}).keys():
        repairs.keep(layout, name)
    table.show(entries)


def _entry(layout: Layout, name: str, engine: PlannedEngine, fault: str | None) -> EngineMetrics:
    validated, timed = layout.output("validate", name), layout.output("benchmark", name) / "benchmark.json"
    parts: list[Record]
    if fault:
        parts = [Outcome(status=results.FAILED, reason=fault, error=None), engine]
    elif skipped := read_json_object(validated / SKIPPED):
        parts = [Outcome(status=results.SKIPPED, reason=skipped["reason"], error=None), engine]
    else:
        parts = [Verdict.load(validated / VERDICT), engine, BenchmarkResult.model_validate(read_json_object(timed))]
    return EngineMetrics.model_validate({key: value for part in parts for key, value in part.to_json().items()})


if __name__ == "__main__":
    command.main("report", __doc__)
