"""Take a float32 graph to an engine's precision: quantize it, choose the nodes to keep, and convert the rest."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from pipeline.checks.comparator import Comparator
from pipeline.checks.measures import rounded
from pipeline.config.precision import QUANTIZED, PrecisionSettings
from pipeline.console import progress_bar
from pipeline.data import holdout
from pipeline.data.store import Reference
from pipeline.detection import nms
from pipeline.errors import BadSetting
from pipeline.graph import cpu, edit, opsets, upcast
from pipeline.graph.rewrites import attention
from pipeline.precision import (
    activation_ranges,
    flops,
    half,
    half_operators,
    higher_precision,
    keep_fp32,
    overflow,
    quantize,
    repair,
    search,
)
from pipeline.results import KeptNode, PrecisionResult, RepairResult
from pipeline.runtime.manifest import Arrays

_MOSTLY = 0.5
_FULL_OPSET = {"fp16": 19, "bf16": 22}  # the first opset in which Q/DQ accepts fp16, and Conv accepts bf16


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

    def result(self) -> PrecisionResult:
        halves, singles = _by_precision(self.model)
        quantized, low, warnings = self.precision in QUANTIZED, set(self.low_nodes()), list(self.warnings)
        share = flops.share(self.costs, low) if self.costs and flops.is_countable(self.model) else None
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
        if quantized:
            return result.model_copy(update={"fp16_nodes": kept(name for name in halves if name not in low)})
        return result


def _by_precision(model: ir.Model) -> tuple[list[str], list[str]]:
    """Return the nodes that compute in half precision, and those in float32."""
    halves, singles = [], []
    for node in model.graph:
        dtypes = {value.dtype for value in (*node.inputs[:1], *node.outputs) if value is not None}
        if node.op_type in ("Cast", "Constant", "Identity", "Shape"):
            continue
        if dtypes.intersection(upcast.HALVES):
            halves.append(str(node.name))
        elif ir.DataType.FLOAT in dtypes:
            singles.append(str(node.name))
    return halves, singles


class _Variants:
    """The graph in low precision, with any set of nodes kept one level higher: fp16 for int8 and fp8, else fp32."""

    def __init__(self, base: ir.Model, settings: PrecisionSettings, in_fp32: dict[str, str]) -> None:
        """`base` is in float32, with its Q/DQ nodes if it gets any. `in_fp32` holds nodes that no variant converts."""
        self._base, self._settings = base, settings
        self.reasons = dict(in_fp32)
        self._in_fp32 = frozenset(in_fp32)

    def __call__(self, kept: frozenset[str]) -> ir.Model:
        model, quantized = self._base.clone(), self._settings.precision in QUANTIZED
        if quantized:
            higher_precision.RemoveQuantization(kept).apply(model)
        in_fp32 = self._in_fp32 if quantized else self._in_fp32 | kept
        (to_half := half.ConvertToHalf(_half_of(self._settings), in_fp32, self._settings.io == "fp16")).apply(model)
        self.reasons |= to_half.unable
        return model


def _half_of(settings: PrecisionSettings) -> str:
    """Return the floating-point type of the graph. int8 and fp8 have fp16 around their Q/DQ nodes."""
    return "fp16" if settings.precision in QUANTIZED else settings.precision


def convert(
    source: ir.Model,
    settings: PrecisionSettings,
    reference: Reference,
    comparator: Comparator | None,
    runners: Mapping[str, repair.Opener],
) -> ConvertedGraph:
    """Return `source` in low precision. This may modify it.

    Given a comparator, also repair the result: search for nodes to keep in higher precision until the tolerance is
    met. Each of `runners` gets a search, which goes on from the one before.
    """
    precision, quantized = settings.precision, settings.precision in QUANTIZED
    calibration_samples = holdout.choose(reference.facts.samples, settings.calibration)
    pinned = keep_fp32.find(source, settings.keep_fp32)
    edit.infer_types(source)
    costs = _costs(source, settings, next(holdout.samples(reference, calibration_samples, rows=1)).inputs)
    if quantized and (trained_in := quantize.own_precision(source)):
        if pinned:
            raise BadSetting(("keep_fp32",), "the model is quantized already, and is taken as it is. Remove this.")
        return _as_trained(ConvertedGraph(source, precision, costs), trained_in)

    def feeds() -> Iterator[Arrays]:
        # Measured ranges can only move nodes to fp32, so fp16 may use held-out samples too.
        return (
            batch.inputs
            for batch in (holdout.samples(reference, calibration_samples) if quantized else reference.distinct())
        )

    attention.ClampMaskConstants().apply(source)
    base = quantize.calibrate(source, precision, settings.calibration.method, feeds) if quantized else source
    base = _at_a_fitting_opset(base, _half_of(settings))
    higher_precision.RemoveQuantization(pinned).apply(base)
    in_fp32, suspects = {}, {}
    if settings.repair:
        in_fp32 = overflow.variances(base) | overflow.angles(base)
        in_fp32 |= overflow.rankings(base, ends_in_nms=bool(reference.interface.nms))
    if settings.repair and precision != "bf16":  # bf16 has float32's range
        peaks = activation_ranges.measure(base, feeds)
        in_fp32 |= overflow.epsilons(base) | overflow.beyond_fp16(base, peaks)
        suspects = {} if quantized else overflow.below_fp16(base, peaks)
    variants = _Variants(base, settings, in_fp32 | pinned)
    converted = ConvertedGraph(
        variants(frozenset()), precision, costs, variants.reasons, calibration_samples if quantized else frozenset()
    )
    for node in base.graph if quantized else ():
        if node.op_type in edit.MATMULS_AND_CONVS and not higher_precision.is_quantized(node):
            converted.reasons.setdefault(str(node.name), "ModelOpt expects no gain from quantizing it")

    kept: frozenset[str] = frozenset()
    for scored_on in runners if comparator else ():
        with tempfile.TemporaryDirectory() as folder:
            # Compared with the fp32 graph, as no choice of precision fixes a fault of the export.
            exact = nms.ending(cpu.faithful_runner(source.clone()), reference.interface)
            fp32_reference = holdout.record(reference, calibration_samples, exact, scored_on == "engine", Path(folder))
            assert comparator
            kept = _repair(
                converted,
                variants,
                kept,
                suspects,
                settings,
                comparator.on(fp32_reference),
                scored_on,
                runners[scored_on],
            )
    if kept:
        converted.seen = calibration_samples
    if not flops.is_countable(converted.model):
        converted.warnings.append(f"Matmuls in loops or branches stay in fp32, so little may be in {precision}.")
    if converted.seen and reference.facts.samples < 2:
        converted.warnings.append("There is one sample, so none is held out from calibration and repair. Add more.")
    return converted


def _costs(source: ir.Model, settings: PrecisionSettings, feed: Arrays) -> dict[str, int]:
    try:
        return flops.count(source.clone(), feed)
    except cpu.CannotRun as error:
        if settings.repair or settings.precision in QUANTIZED:
            problem = f"ONNX Runtime cannot run the graph ({error}), so its values cannot be measured."
            raise BadSetting(("precision",), f"{problem} Use fp32, or fp16 with `repair: false`.") from None
        return {}


def _at_a_fitting_opset(model: ir.Model, precision: str) -> ir.Model:
    """Raise the opset, if that lets more nodes take this precision."""
    current, full = model.opset_imports.get("", 1), _FULL_OPSET[precision]

    def converts(node: ir.Node, opset: int) -> bool:
        return not isinstance(half_operators.signature(node, opset, precision), str)

    on_floats = (n for n in model.graph if any(v is not None and v.dtype == ir.DataType.FLOAT for v in n.inputs))
    gains = current < full and any(converts(node, full) and not converts(node, current) for node in on_floats)
    return opsets.raised(model, full) if gains else model


def _as_trained(converted: ConvertedGraph, trained_in: str) -> ConvertedGraph:
    if trained_in != converted.precision:
        raise BadSetting(
            ("precision",), f"the model is quantized in {trained_in} already. Ask for that, or for fp32 or fp16."
        )
    converted.warnings.append(
        f"The model is quantized already, and keeps its own {trained_in} scales. The rest stays in fp32."
    )
    return converted


def _repair(
    converted: ConvertedGraph,
    variants: _Variants,
    before: frozenset[str],
    suspects: Mapping[str, str],
    settings: PrecisionSettings,
    comparator: Comparator,
    scored_on: str,
    open_runner: repair.Opener,
) -> frozenset[str]:
    """Return the nodes that are kept in higher precision, with those that were `before`."""
    total = max(sum(converted.costs.values()), 1)
    shares = {name: converted.costs.get(name, 0) / total for name in converted.low_nodes()}
    allowance = sum(shares.values()) - settings.search.min_share
    with progress_bar() as bar:
        title = f"Meeting the tolerance in {settings.precision}"
        trials = repair.ScoredTrials(
            lambda more: variants(before | more), open_runner, comparator, settings.search.time_limit, bar, title
        )
        outcome = search.Searcher(shares, allowance, trials, settings.search).run(suspects)
        trials.finish()
    if kept := frozenset(outcome.kept):
        converted.model = variants(before | kept)
    for name, sensitivity in outcome.kept.items():
        if sensitivity is None:
            converted.reasons[name] = suspects[name]
            continue
        effect = (
            "gives NaN, infinity or a wrong shape"
            if math.isinf(sensitivity)
            else f"uses {sensitivity:.0%} of max_error"
        )
        converted.reasons[name] = f"in {settings.precision}, its group of nodes alone {effect}"
    converted.repair = RepairResult(
        scored_on=scored_on,
        outcome=outcome.ending,
        trials=trials.count,
        lifted_nodes=len(before | kept),
        error_before=rounded(trials.errors[frozenset()]),
        best_error=rounded(trials.errors[kept]),
    )
    if outcome.ending == "time limit":
        converted.warnings.append("Repair stopped at `search.time_limit`, so another machine may give another graph.")
    return before | kept
