"""Write metrics.json, the page, the summary and the plots to reports/, and show a table."""

from collections.abc import Mapping

from pipeline.files import read_json, read_json_object
from pipeline.report import metrics, publish, ranking, table
from pipeline.stages import command
from pipeline.stages.job import SKIPPED, Job


def run(job: Job, faults: Mapping[str, str] | None = None) -> None:
    """`faults` says why some engines have no verdict, which fails them."""
    engines = {}
    for name, planned in job.key.settings["engines"].items():
        validated = job.layout.output("validate", name)
        if fault := (faults or {}).get(name):
            engines[name] = {"status": metrics.FAILED, "reason": fault, "error": None, **planned}
            continue
        if skipped := read_json_object(validated / SKIPPED):
            verdict = {"status": metrics.SKIPPED, "reason": skipped["reason"], "error": None}
        else:
            verdict = read_json(validated / "verdict.json")
        engines[name] = verdict | planned | read_json_object(job.layout.output("benchmark", name) / "benchmark.json")
    engines = ranking.ranked(engines)
    publish.write(job.output, engines)
    metrics.write(job.layout.metrics, job.key.settings["plan"], engines)
    table.show(engines)


if __name__ == "__main__":
    command.main("report", __doc__)
