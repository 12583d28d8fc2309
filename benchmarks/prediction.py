"""Measure how well the CPU check predicts an engine's error, on this machine's GPU: python -m benchmarks.prediction"""

from __future__ import annotations

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import table
from pipeline.checks.findings import Findings
from pipeline.checks.measures import rounded
from pipeline.errors import PipelineError, summary
from pipeline.files import read_json, write_json
from pipeline.graph import cpu, files
from pipeline.project import params, planner
from pipeline.project.layout import Layout
from pipeline.runtime import Engine, cuda, trt
from pipeline.stages import runner
from pipeline.workflow.job import Job

PARAMS = Path(__file__).parent / "precisions" / "params.yaml"
LAYOUT = Layout.of(PARAMS)


def _outcome(findings: Findings) -> dict[str, Any]:
    return {"error": rounded(findings.error, 2), "passes": not findings.problems, "problems": findings.problems}


def prepare(model: str) -> None:
    runner.update(PARAMS, "simplify", [model], run=runner.run_planned, exclusive=False)


def measure(name: str) -> dict[str, Any]:
    runner.update(PARAMS, "precision", [name], run=runner.run_planned, exclusive=False)
    key = LAYOUT.recorded("validate", name)
    assert key
    job = Job(key, LAYOUT, Path())
    comparator, graph = (
        job.comparator(),
        job.input("precision") / files.MODEL,
    )
    found: dict[str, Any] = {
        "limit": comparator.tolerances.limit(),
        "cpu": _outcome(comparator(cpu.faithful_runner(graph))),
    }
    found["share"] = read_json(graph.with_name("precision.json"))["low_precision_share"]
    try:
        runner.update(PARAMS, "build", [name], run=runner.run_planned, exclusive=False)
        with Engine.load(job.input("build"), allow_failed=True) as engine:
            found["gpu"] = _outcome(comparator(engine))
    except PipelineError as error:
        found["refused"] = summary(error)
    print(name, found, flush=True)
    return found


def _apart(work: Any, name: str) -> Any:
    """Work in a process of its own, so that a crash in one engine spares the others."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, name).result()


def main() -> None:
    gpu, settings = cuda.describe(), params.load(PARAMS)
    planner.write(planner.make(settings), LAYOUT)
    with ThreadPoolExecutor(len(settings.models)) as models, ThreadPoolExecutor(os.cpu_count()) as engines:
        prepared = {name: models.submit(_apart, prepare, name) for name in settings.models}

        def measured(name: str) -> Any:
            prepared[settings.engines[name].model].result()
            return _apart(measure, name)

        found = dict(zip(settings.engines, engines.map(measured, settings.engines), strict=True))
    write_json(table.PREDICTIONS, {"gpu": gpu.name, "backend": str(trt.load("rtx")), "engines": found})


if __name__ == "__main__":
    main()
