"""Take a float32 graph to an engine's precision: convert it, keep what is pinned, and repair it."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from pipeline.checks.comparator import Comparator
from pipeline.checks.measures import rounded
from pipeline.config.precision import QUANTIZED, PrecisionSettings
from pipeline.console import progress_bar
from pipeline.data import holdout
from pipeline.data.store import Reference
from pipeline.errors import BadSetting
from pipeline.graph import attention, cpu, edit, upcast
from pipeline.precision import autocast, flops, higher_precision, keep_fp32, quantize, repair, search
from pipeline.results import KeptNode, PrecisionResult, RepairResult
from pipeline.runtime.manifest import Arrays

_MOSTLY = 0.5


@dataclass
class ConvertedGraph:
    model: ir.Model
    precision: str
    costs: dict[str, int]  # each node's FLOPs; none where ONNX Runtime cannot run the graph
    reasons: dict[str, str] = field(default_factory=dict)  # why a node is not in low precision
    seen: frozenset[int] = frozenset()  # the samples that shaped the graph
    repair: RepairResult | None = None
    warnings: list[str] = field(default_factory=list)

    def low_nodes(self) -> list[str]:
        is_low = higher_precision.is_quantized if self.precision in QUANTIZED else upcast.is_half
        return [str(node.name) for node in self.model.graph if is_low(node)]

    @property
    def share(self) -> float | None:
        known = self.costs and flops.is_countable(self.model)
        return flops.share(self.costs, self.low_nodes()) if known else None

    def result(self) -> PrecisionResult:
        share, (halves, singles) = self.share, autocast.by_precision(self.model)
        quantized, low, warnings = self.precision in QUANTIZED, set(self.low_nodes()), list(self.warnings)
        if share is not None and share < _MOSTLY:
            warnings.append(f"Only {share:.0%} of the FLOPs are in {self.precision}; the rest are in higher precision.")

        def kept(names: Iterable[str]) -> list[KeptNode]:
            return [KeptNode(name=name, reason=self.reasons[name]) for name in names if name in self.reasons]

        result = PrecisionResult(
            low_precision_nodes=len(low if quantized else halves),
            low_precision_share=None if share is None else round(share, 4),
            fp32_nodes=kept(singles),
            repair=self.repair,
            warnings=warnings,
        )
        return (
            result.model_copy(update={"fp16_nodes": kept(n for n in halves if n not in low)}) if quantized else result
        )


def convert(
    source: ir.Model,
    settings: PrecisionSettings,
    reference: Reference,
    comparator: Comparator | None,
    opener: repair.Opener,
) -> ConvertedGraph:
    """This uses up `source`. Repair needs the comparator, and runs the variants that it tries with `opener`."""
    precision = settings.precision
    chosen = holdout.choose(reference.facts.samples, settings.calibration)
    pinned = keep_fp32.find(source, settings.keep_fp32)
    try:
        costs = flops.count(source.clone(), next(holdout.samples(reference, chosen)).inputs)
    except cpu.CannotRun as error:
        if settings.repair or precision in QUANTIZED:
            problem = f"ONNX Runtime cannot run the graph ({error}), so its values cannot be measured."
            raise BadSetting(("precision",), f"{problem} Use fp32, or fp16 with `repair: false`.") from None
        costs = {}
    if precision in QUANTIZED and (own := quantize.own_precision(source)):
        if pinned:
            raise BadSetting(("keep_fp32",), "the model is quantized already, and is taken as it is. Remove this.")
        return _as_trained(ConvertedGraph(source, precision, costs), own)
    attention.ClampMaskConstants().apply(source)
    weights = higher_precision.float32_weights(source)
    with tempfile.TemporaryDirectory() as folder:
        if comparator:
            # Compared with the fp32 graph, as no choice of precision fixes a fault of the export.
            exact, every_shape = cpu.faithful_runner(source.clone()), settings.repair == "engine"
            comparator = comparator.on(holdout.record(reference, chosen, exact, every_shape, Path(folder)))
            del exact
        converted = _to_low_precision(source, settings, reference, chosen, costs)
        if pinned:
            higher_precision.dequantize(converted.model, pinned)
            higher_precision.to_float32(converted.model, pinned, weights)
            converted.reasons |= pinned
        if comparator:
            _repair(converted, settings, comparator, opener, weights, chosen)
    if not flops.is_countable(converted.model):
        converted.warnings.append(
            f"Matmuls and convolutions in loops or branches stay in fp32, so little may be in {precision}."
        )
    if converted.seen and reference.facts.samples < 2:
        converted.warnings.append("There is one sample, so none is held out from calibration and repair. Add more.")
    return converted


def _as_trained(converted: ConvertedGraph, own: str) -> ConvertedGraph:
    if own != converted.precision:
        raise BadSetting(("precision",), f"the model is quantized in {own} already. Ask for that, or for fp32 or fp16.")
    converted.warnings.append(
        f"The model is quantized already, and keeps its own {own} scales. The rest stays in fp32."
    )
    return converted


def _to_low_precision(
    source: ir.Model, settings: PrecisionSettings, reference: Reference, chosen: frozenset[int], costs: dict[str, int]
) -> ConvertedGraph:
    precision, quantized = settings.precision, settings.precision in QUANTIZED

    def feeds() -> Iterator[Arrays]:
        # Ranges only ever keep a node in fp32, so fp16 may take them from every sample.
        return (batch.inputs for batch in (holdout.samples(reference, chosen) if quantized else reference.batches()))

    if quantized:
        source = quantize.calibrate(source, precision, settings.calibration.method, feeds)
    half = "bf16" if precision == "bf16" else "fp16"
    half_graph = autocast.to_half(source, half, feeds(), bool(settings.repair), keep_io=settings.io == "fp32")
    converted = ConvertedGraph(
        half_graph.model, precision, costs, half_graph.kept, chosen if quantized else frozenset()
    )
    if quantized:
        skipped = (
            n
            for n in converted.model.graph
            if n.op_type in edit.MATMULS_AND_CONVS and not higher_precision.is_quantized(n)
        )
        converted.reasons = {
            str(node.name): "ModelOpt expects no gain from quantizing it" for node in skipped
        } | half_graph.kept
    return converted


def _repair(
    converted: ConvertedGraph,
    settings: PrecisionSettings,
    comparator: Comparator,
    opener: repair.Opener,
    weights: higher_precision.Weights,
    chosen: frozenset[int],
) -> None:
    def keep(model: ir.Model, names: frozenset[str]) -> ir.Model:
        if settings.precision in QUANTIZED:
            higher_precision.dequantize(model, names)
        else:
            higher_precision.to_float32(model, names, weights)
        return model

    total = max(sum(converted.costs.values()), 1)
    shares = {name: converted.costs.get(name, 0) / total for name in converted.low_nodes()}
    allowance = sum(shares.values()) - settings.search.min_share
    with progress_bar() as bar:
        trials = repair.Trials(
            lambda names: keep(converted.model.clone(), names),
            opener,
            comparator,
            settings.search.time_limit,
            bar,
            f"Meeting the tolerance in {settings.precision}",
        )
        outcome = search.Searcher(shares, allowance, trials, settings.search).run()
        trials.finish()
    kept = frozenset(outcome.kept)
    if kept:
        keep(converted.model, kept)
        converted.seen = chosen
    for name, sensitivity in outcome.kept.items():
        effect = (
            "gives NaN, infinity or a wrong shape"
            if math.isinf(sensitivity)
            else f"uses {sensitivity:.0%} of max_error"
        )
        converted.reasons[name] = f"in {settings.precision}, its group of nodes alone {effect}"
    converted.repair = RepairResult(
        scored_on=str(settings.repair),
        outcome=outcome.ending,
        trials=trials.count,
        lifted_nodes=len(kept),
        error_before=rounded(trials.errors[frozenset()]),
        best_error=rounded(trials.errors[kept]),
    )
    if outcome.ending == "time limit":
        converted.warnings.append("Repair stopped at `search.time_limit`, so another machine may give another graph.")
