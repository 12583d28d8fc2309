"""Time an engine on the GPU at each `opt` shape, beside its source model where that runs there."""

from __future__ import annotations

from pipeline.files import write_json
from pipeline.results import VERDICT, Verdict
from pipeline.stages import command
from pipeline.stages.job import SKIPPED, Job


def run(job: Job) -> None:
    from pipeline.steps.benchmark import benchmark

    verdict = Verdict.load(job.input("validate") / VERDICT)
    if verdict.checked_on != "gpu" or not verdict.ran:
        write_json(job.output / SKIPPED, {"reason": "the engine does not run"})
        return
    model = job.snapshot if job.key.settings.source else None
    job.save_result(benchmark(job.name, job.input("build"), job.engine_reference(), model, job.output))


if __name__ == "__main__":
    command.main("benchmark", __doc__)
