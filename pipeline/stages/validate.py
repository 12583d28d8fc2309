"""Compare an engine with the source model. A missed tolerance is a verdict, which the gate acts on."""

from __future__ import annotations

from pipeline.results import BuildResult, ExportResult, PrecisionResult, SimplifyResult
from pipeline.stages import command
from pipeline.stages.job import SKIPPED, Job


def run(job: Job) -> None:
    from pipeline.data import holdout
    from pipeline.graph import files
    from pipeline.steps.validate import History, validate, write_validated

    history = History(job.result_of("build", BuildResult))
    if not (job.input("precision") / SKIPPED).exists():
        history = History(
            history.build,
            {stage: job.input(stage) / files.MODEL for stage in ("export", "simplify", "precision")},
            job.result_of("export", ExportResult),
            job.result_of("simplify", SimplifyResult),
            job.result_of("precision", PrecisionResult),
        )
    comparator = job.comparator(holdout.load_seen(job.input("precision")))
    verdict = validate(job.name, job.input("build"), comparator, history, job.key.gpu)
    write_validated(job.input("build"), verdict, job.output)


if __name__ == "__main__":
    command.main("validate", __doc__)
