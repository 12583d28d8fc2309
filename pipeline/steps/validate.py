"""Compare an engine with the source model. A missed tolerance is a verdict, and no exception."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pipeline import paths
from pipeline.checks import verdict
from pipeline.checks.comparator import Comparator
from pipeline.console import say
from pipeline.results import FAILED, BuildResult, ExportResult, PrecisionResult, SimplifyResult, Verdict
from pipeline.runtime.manifest import Gpu, Manifest

_REPORTED_TOLERANCES = {"max_error", "min_cosine", "min_agreement", "max_accuracy_drop", "compare"}


@dataclass(frozen=True)
class History:
    """How an engine was made. A path with no ONNX graph has only `build`."""

    build: BuildResult
    graphs: Mapping[str, Path] = field(default_factory=dict)  # of `export`, `simplify` and `precision`, in order
    export: ExportResult = field(default_factory=ExportResult)
    simplify: SimplifyResult = field(default_factory=SimplifyResult)
    precision: PrecisionResult = field(default_factory=PrecisionResult)


def validate(name: str, engine: Path, comparator: Comparator, history: History, gpu: Gpu | None) -> Verdict:
    """Run the engine in a folder on `gpu`; with none, run its graph on the CPU."""
    manifest, reference, tolerances = Manifest.load(engine), comparator.reference, comparator.tolerances
    again = paths.named(manifest.path).validate_again_after_jit
    found = verdict.reach(engine, history.graphs, comparator, again, on_gpu=bool(gpu))
    reason = found.reason + (_after_repair(history.precision, manifest.precision) if found.status == FAILED else "")
    say(f"{name}: {found.status}: {reason}")
    steps = history.export, history.simplify, history.precision, history.build
    last = "engine" if gpu or not history.graphs else "precision"
    return Verdict.model_validate(
        {
            **found.to_json(),
            **history.export.to_json(),
            **history.precision.to_json(),
            **history.build.to_json(),
            "reason": reason,
            "warnings": [*reference.facts.warnings, *(text for step in steps for text in step.warnings)],
            "max_error": tolerances.limit(),
            "budget": tolerances.model_dump(include=_REPORTED_TOLERANCES, exclude_none=True),
            "gpu": gpu.name if gpu and found.checked_on else None,
            "source_accuracy": found.source_accuracy if found.ran else reference.facts.accuracy,
            "samples": reference.facts.samples,
            "held_out_samples": reference.facts.samples - len(comparator.seen),
            "random_inputs": reference.interface.random,
            "batch_axis": reference.interface.batch,
            "error_by_stage": {**history.simplify.errors, last: found.error},
            "path": manifest.path,
            "backend": manifest.backend,
            "toolchain": manifest.toolchain,
            "hashes": manifest.hashes,
            "provenance": {key: value for key, value in manifest.provenance.items() if key != "libraries"},
        }
    )


def _after_repair(result: PrecisionResult, precision: str) -> str:
    """Say what repair reached, and what is left to try."""
    if not (repair := result.repair):
        return ""
    best = "NaN or infinity" if repair.best_error is None else f"error {repair.best_error:.3g}"
    low = result.low_precision_share
    share = f"{result.low_precision_nodes} nodes" if low is None else f"{low:.0%} of the FLOPs"
    advice = {
        "met": "Lower `search.aim`, or add samples. If only the engine fails, try `repair: engine`.",
        "missed": "Lower `search.min_share`, or choose a higher precision.",
        "time limit": "Raise `search.time_limit`.",
        "not the precision": f"It fails with no node in {precision} too, so check the tolerance.",
    }
    return f" Repair's best was {best} on its own samples, with {share} in {precision}. {advice[repair.outcome]}"
