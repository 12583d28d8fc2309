"""Compare an engine with the source model. A missed tolerance is a verdict, which the gate acts on."""

from pipeline.checks import verdict
from pipeline.checks.judge import Judge
from pipeline.config.engine import Tolerances
from pipeline.console import say
from pipeline.files import read_json, read_json_object, write_json
from pipeline.graph import files
from pipeline.runtime.manifest import Manifest
from pipeline.stages import command
from pipeline.stages.job import Job


def run(job: Job) -> None:
    tolerances, reference, gpu = job.settings(Tolerances), job.engine_reference(), job.key.gpu
    graphs = {stage: job.input(stage) / files.MODEL for stage in ("export", "simplify", "precision")}
    reached = verdict.reach(job.input("build"), graphs, Judge(reference, tolerances), on_gpu=bool(gpu))
    manifest, simplified = Manifest.load(job.input("build")), read_json(job.input("simplify") / "simplify.json")
    exported = read_json(job.input("export") / "export.json")
    entry = reached.to_json()
    entry |= {
        "max_error": tolerances.max_error,
        "gpu": gpu["name"] if gpu and reached.checked_on else None,
        "source_accuracy": reference.facts.accuracy,
        "samples": reference.facts.samples,
        "random_inputs": reference.interface.random,
        "error_by_stage": {**simplified["errors"], "engine" if gpu else "precision": entry["error"]},
        "backend": manifest.backend,
        "toolchain": manifest.toolchain,
        **exported,
        **read_json_object(job.input("precision") / "precision.json"),
        **read_json_object(job.input("build") / "tuning.json"),
        "warnings": [*reference.facts.warnings, *exported["warnings"], *simplified["warnings"]],
    }
    write_json(job.output / "verdict.json", entry)
    say(f"{job.name}: {reached.status}: {reached.reason}")


if __name__ == "__main__":
    command.main("validate", __doc__)
