"""Compare an engine with the source model. A missed tolerance is a verdict, which the gate acts on."""

from typing import Any

from pipeline.checks import verdict
from pipeline.checks.judge import Judge
from pipeline.config.engine import Tolerances
from pipeline.console import say
from pipeline.files import read_json_object, write_json
from pipeline.graph import files
from pipeline.runtime.manifest import Manifest
from pipeline.stages import command
from pipeline.stages.job import SEEN, Job

_BUDGET = {"max_error", "min_cosine", "min_agreement", "max_accuracy_drop", "compare"}


def run(job: Job) -> None:
    tolerances, reference, gpu = job.settings(Tolerances), job.engine_reference(), job.key.gpu
    manifest = Manifest.load(job.input("build"))
    stages = ("export", "simplify", "precision") if manifest.path == "onnx" else ()
    seen = frozenset(read_json_object(job.input("precision") / SEEN).get("samples", ()))
    graphs = {stage: job.input(stage) / files.MODEL for stage in stages}
    reached = verdict.reach(job.input("build"), graphs, Judge(reference, tolerances, seen), on_gpu=bool(gpu))
    records = [read_json_object(job.input(stage) / f"{stage}.json") for stage in (*stages, "build")]
    made = {name: value for record in records for name, value in record.items()}
    entry = reached.to_json()
    entry |= {
        "reason": reached.reason + (_after_repair(made, manifest.precision) if reached.status == "failed" else ""),
        "max_error": tolerances.limit(),
        "budget": tolerances.model_dump(include=_BUDGET, exclude_none=True),
        "gpu": gpu["name"] if gpu and reached.checked_on else None,
        "source_accuracy": entry["source_accuracy"] if entry["ran"] else reference.facts.accuracy,
        "samples": reference.facts.samples,
        "held_out_samples": reference.facts.samples - len(seen),
        "random_inputs": reference.interface.random,
        "error_by_stage": {**made.pop("errors", {}), "engine" if gpu or not stages else "precision": entry["error"]},
        "path": manifest.path,
        "backend": manifest.backend,
        "toolchain": manifest.toolchain,
        "hashes": manifest.hashes,
        "provenance": {name: value for name, value in manifest.provenance.items() if name != "libraries"},
        "batch_axis": reference.interface.batch,
        **made,
        **read_json_object(job.input("build") / "tuning.json"),
        "warnings": [*reference.facts.warnings, *(text for record in records for text in record.get("warnings", ()))],
    }
    write_json(job.output / "verdict.json", entry)
    say(f"{job.name}: {reached.status}: {entry['reason']}")


def _after_repair(made: dict[str, Any], precision: str) -> str:
    """Say what repair reached, and what is left to try."""
    repair = made.get("repair")
    if not repair:
        return ""
    best = "NaN or infinity" if repair["best_error"] is None else f"error {repair['best_error']:.3g}"
    low = made["low_precision_share"]
    share = f"{made['low_precision_nodes']} nodes" if low is None else f"{low:.0%} of the arithmetic"
    advice = {
        "met": "Lower `search.aim`, or add samples. If only the engine fails, try `repair: engine`.",
        "missed": "Lower `search.min_share`, or choose a higher precision.",
        "time limit": "Raise `search.time_limit`.",
        "not the precision": f"It fails with no node in {precision} too, so check the budget.",
    }
    return f" Repair's best was {best} on its own samples, with {share} in {precision}. {advice[repair['outcome']]}"


if __name__ == "__main__":
    command.main("validate", __doc__)
