"""Say what to try about a failed engine. Advice that cannot help is worse than none."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from pipeline.data.store import ReferenceFacts
from pipeline.graph import edit, files, lint
from pipeline.results import PrecisionResult, Verdict

_BY_STAGE = {
    "export": "The float32 graph differs already, so no precision or repair can help. Look for randomness, ties in a "
    "sort, or Python control flow in the model, or try another `exporter` or `opset`.",
    "simplify": "The float32 graph differs already, so no precision or repair can help. Read the warnings.",
}
_BY_OUTCOME = {
    "met": "Lower `search.aim`.",
    "missed": "Lower `search.min_share`, or choose a higher precision.",
    "time limit": "Raise `search.time_limit`.",
}
_MISREAD = (
    "TensorRT reads a node of this graph wrongly. The warnings, and `trt-pipeline inspect`, name the likely ones."
)


def for_failure(found: Verdict, converted: PrecisionResult, precision: str) -> str:
    stage, checks = found.first_difference, set(found.failed_checks)
    if stage == "reference":
        return "Check the weights and the `labels`." if "min_accuracy" in checks else "Correct `validate.compare`."
    if stage in _BY_STAGE:
        return _BY_STAGE[stage]
    if "shape" in checks and stage == "engine":
        return _MISREAD
    if not checks or checks <= {"run", "batch", "order"}:
        return ""
    if stage == "engine":
        return "Its graph is right on the CPU. " + _on_the_engine(converted, precision)
    if not (repair := converted.repair):
        return "" if precision == "fp32" else "Turn `repair` on, or choose a higher precision."
    best = "NaN or infinity" if repair.best_error is None else f"error {repair.best_error:.3g}"
    low = converted.low_precision_share
    share = f"{converted.low_precision_nodes} nodes" if low is None else f"{low:.0%} of the FLOPs"
    remedy = _BY_OUTCOME.get(repair.outcome, f"It fails with no node in {precision} too, so check the tolerance.")
    return f"Repair's best was {best} on its own samples, with {share} in {precision}. {remedy}"


def on_discrete_choices(found: Verdict, graph: Path | None) -> str:
    """Rounding that changes a choice gives a large error, however small it is itself."""
    if not graph or found.first_difference not in ("precision", "engine") or "finite" in found.failed_checks:
        return ""
    if not (nodes := lint.choices_inside(files.load(graph))):
        return ""
    return (
        f"Later layers use top-k indices ({edit.labels(nodes)}), which rounding changes where scores nearly tie. "
        "If so, judge the task's result with `validate.compare` or `min_agreement`, or use fp32."
    )


def _on_the_engine(converted: PrecisionResult, precision: str) -> str:
    if precision == "fp32" or (converted.repair and converted.repair.scored_on == "engine"):
        return "`trt-pipeline bisect` names the layer; another `backend` may have it right."
    return "Try `repair: engine`, or find the layer with `trt-pipeline bisect`."


def on_weak_reference(facts: ReferenceFacts) -> Iterator[str]:
    for name, output in facts.outputs.items():
        if output.weakness in ("all zero", "empty"):
            yield f"The source model's '{name}' is {output.weakness} on every sample, so this proves nothing about it."
