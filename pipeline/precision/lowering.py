"""Take a float32 graph to an engine's precision: convert it, keep what is pinned, and repair it."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from pipeline.checks.judge import Judge
from pipeline.checks.measures import rounded
from pipeline.config.precision import QUANTIZED, PrecisionSettings
from pipeline.console import progress_bar
from pipeline.data import holdout
from pipeline.data.store import Reference
from pipeline.errors import BadSetting
from pipeline.graph import attention, cpu, edit, widening
from pipeline.precision import arithmetic, autocast, lifting, pins, quantize, repair, search
from pipeline.runtime.manifest import Arrays

_MOSTLY = 0.5


@dataclass
class Lowered:
    model: ir.Model
    precision: str
    costs: dict[str, int]  # each node's arithmetic; none where ONNX Runtime cannot run the graph
    reasons: dict[str, str] = field(default_factory=dict)  # why a node is not in low precision
    seen: frozenset[int] = frozenset()  # the samples that shaped the graph
    repair: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)

    def low_nodes(self) -> list[str]:
        is_low = lifting.is_quantized if self.precision in QUANTIZED else widening.is_half
        return [str(node.name) for node in self.model.graph if is_low(node)]

    @property
    def share(self) -> float | None:
        known = self.costs and arithmetic.is_countable(self.model)
        return arithmetic.share(self.costs, self.low_nodes()) if known else None

    def record(self) -> dict[str, Any]:
        """Return what metrics.json says of the conversion."""
        share, (halves, singles) = self.share, autocast.by_precision(self.model)
        record: dict[str, Any] = {
            "low_precision_nodes": len(self.low_nodes() if self.precision in QUANTIZED else halves),
            "low_precision_share": None if share is None else round(share, 4),
            "fp32_nodes": [{"name": name, "reason": self.reasons[name]} for name in singles if name in self.reasons],
            "repair": self.repair,
        }
        if self.precision in QUANTIZED:
            low = set(self.low_nodes())
            record["fp16_nodes"] = [
                {"name": name, "reason": self.reasons[name]} for name in halves if name in self.reasons.keys() - low
            ]
        mostly_not = f"Only {share or 0:.0%} of the arithmetic is in {self.precision}; the rest is in higher precision."
        return {**record, "warnings": [*self.warnings, *[mostly_not] * (share is not None and share < _MOSTLY)]}


def lower(
    source: ir.Model, settings: PrecisionSettings, reference: Reference, judge: Judge | None, opener: repair.Opener
) -> Lowered:
    """This uses up `source`. Repair needs the judge, and runs the variants that it tries with `opener`."""
    precision = settings.precision
    chosen = holdout.choose(reference.facts.samples, settings.calibration)
    pinned = pins.find(source, settings.keep_fp32)
    try:
        costs = arithmetic.count(source.clone(), next(holdout.samples(reference, chosen)).inputs)
    except cpu.CannotRun as error:
        if settings.repair or precision in QUANTIZED:
            problem = f"ONNX Runtime cannot run the graph ({error}), so its values cannot be measured."
            raise BadSetting(("precision",), f"{problem} Use fp32, or fp16 with `repair: false`.") from None
        costs = {}
    if precision in QUANTIZED and (own := quantize.own_precision(source)):
        if pinned:
            raise BadSetting(("keep_fp32",), "the model is quantized already, and is taken as it is. Remove this.")
        return _as_trained(Lowered(source, precision, costs), own)
    attention.soften_masks(source)
    weights = lifting.float32_weights(source)
    with tempfile.TemporaryDirectory() as folder:
        if judge:
            # Judged against the fp32 graph, as no choice of precision mends a fault of the export.
            exact, every_shape = cpu.faithful_runner(source.clone()), settings.repair == "engine"
            judge = judge.on(holdout.record(reference, chosen, exact, every_shape, Path(folder)))
            del exact
        lowered = _convert(source, settings, reference, chosen, costs)
        if pinned:
            lifting.dequantize(lowered.model, pinned)
            lifting.to_float32(lowered.model, pinned, weights)
            lowered.reasons |= pinned
        if judge:
            _repair(lowered, settings, judge, opener, weights, chosen)
    if not arithmetic.is_countable(lowered.model):
        lowered.warnings.append(f"Products in loops or branches stay in fp32, so little of it may be in {precision}.")
    if lowered.seen and reference.facts.samples < 2:
        lowered.warnings.append("There is one sample, so none is held out from calibration and repair. Add more.")
    return lowered


def _as_trained(lowered: Lowered, own: str) -> Lowered:
    if own != lowered.precision:
        raise BadSetting(("precision",), f"the model is quantized in {own} already. Ask for that, or for fp32 or fp16.")
    lowered.warnings.append(f"The model is quantized already, and keeps its own {own} scales. The rest stays in fp32.")
    return lowered


def _convert(
    source: ir.Model, settings: PrecisionSettings, reference: Reference, chosen: frozenset[int], costs: dict[str, int]
) -> Lowered:
    precision, quantized = settings.precision, settings.precision in QUANTIZED

    def feeds() -> Iterator[Arrays]:
        # Ranges only ever widen a node, so fp16 may take them from every sample.
        return (batch.inputs for batch in (holdout.samples(reference, chosen) if quantized else reference.batches()))

    if quantized:
        source = quantize.calibrate(source, precision, settings.calibration.method, feeds)
    half = "bf16" if precision == "bf16" else "fp16"
    converted = autocast.to_half(source, half, feeds(), bool(settings.repair), keep_io=settings.io == "fp32")
    lowered = Lowered(converted.model, precision, costs, converted.kept, chosen if quantized else frozenset())
    if quantized:
        skipped = (n for n in lowered.model.graph if n.op_type in edit.PRODUCTS and not lifting.is_quantized(n))
        lowered.reasons = {
            str(node.name): "ModelOpt expects no gain from quantizing it" for node in skipped
        } | converted.kept
    return lowered


def _repair(
    lowered: Lowered,
    settings: PrecisionSettings,
    judge: Judge,
    opener: repair.Opener,
    weights: lifting.Weights,
    chosen: frozenset[int],
) -> None:
    def lift(model: ir.Model, names: frozenset[str]) -> ir.Model:
        if settings.precision in QUANTIZED:
            lifting.dequantize(model, names)
        else:
            lifting.to_float32(model, names, weights)
        return model

    total = max(sum(lowered.costs.values()), 1)
    shares = {name: lowered.costs.get(name, 0) / total for name in lowered.low_nodes()}
    allowance = sum(shares.values()) - settings.search.min_share
    with progress_bar() as bar:
        trials = repair.Trials(
            lambda names: lift(lowered.model.clone(), names),
            opener,
            judge,
            settings.search.time_limit,
            bar,
            f"Meeting the budget in {settings.precision}",
        )
        outcome = search.Searcher(shares, allowance, trials, settings.search).run()
        trials.finish()
    lifted = frozenset(outcome.lifted)
    if lifted:
        lift(lowered.model, lifted)
        lowered.seen = chosen
    for name, harm in outcome.lifted.items():
        effect = "gives NaN, infinity or a wrong shape" if math.isinf(harm) else f"uses {harm:.0%} of max_error"
        lowered.reasons[name] = f"in {settings.precision}, its group of nodes alone {effect}"
    lowered.repair = {
        "scored_on": settings.repair,
        "outcome": outcome.ending,
        "trials": trials.count,
        "lifted_nodes": len(lifted),
        "error_before": rounded(trials.errors[frozenset()]),
        "best_error": rounded(trials.errors[lifted]),
    }
    if outcome.ending == "time limit":
        lowered.warnings.append("Repair stopped at `search.time_limit`, so another machine may give another graph.")
