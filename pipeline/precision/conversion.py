"""Take a float32 graph to an engine's precision: quantize it, choose the nodes to keep, and convert the rest."""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir
from pydantic import Field

from pipeline.checks.comparator import Comparator
from pipeline.checks.measures import rounded
from pipeline.config.precision import QUANTIZED, PrecisionSettings, Search
from pipeline.console import progress_bar
from pipeline.data import holdout
from pipeline.data.store import Reference
from pipeline.detection import nms
from pipeline.errors import BadSetting, BuildError, EngineError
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
    transformer,
)
from pipeline.precision.layer_bisect import Opener
from pipeline.results import KeptNode, PrecisionResult, Record, RepairResult
from pipeline.runtime.manifest import Arrays

_MOSTLY = 0.5
_FULL_OPSET = {"fp16": 19, "bf16": 22}  # the first opset in which Q/DQ accepts fp16, and Conv accepts bf16


class Choices(Record):
    """What a conversion has decided, from which it can go on later. Each node comes with its reason."""

    fp32: dict[str, str] = Field(default_factory=dict)  # by rule
    suspects: dict[str, str] = Field(default_factory=dict)  # for repair to try first
    lifted: dict[str, str] = Field(default_factory=dict)  # by repair: to fp16 for int8 and fp8, and else to fp32
    seen: list[int] = Field(default_factory=list)  # the samples that shaped the graph
    repair: RepairResult | None = None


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


def _half_of(settings: PrecisionSettings) -> str:
    """Return the floating-point type of the graph. int8 and fp8 have fp16 around their Q/DQ nodes."""
    return "fp16" if settings.precision in QUANTIZED else settings.precision


class Conversion:
    """A graph in low precision, with any set of nodes kept one level higher."""

    def __init__(
        self, source: ir.Model, settings: PrecisionSettings, reference: Reference, earlier: Choices | None = None
    ) -> None:
        """`source` is in float32, and may be modified."""
        self._source, self._settings, self._reference = source, settings, reference
        self._is_quantized, self._unable = settings.precision in QUANTIZED, dict[str, str]()
        self._samples = holdout.choose(reference.facts.samples, settings.calibration)
        pinned = keep_fp32.find(source, settings.keep_fp32)
        edit.infer_types(source)
        self._costs = _costs(source, settings, next(holdout.samples(reference, self._samples, rows=1)).inputs)
        self.is_as_trained = self._is_quantized and _is_quantized_already(source, settings.precision, pinned)
        self._base, self.choices = source, earlier or Choices()
        if self.is_as_trained:
            return
        attention.ClampMaskConstants().apply(source)
        is_by_result = self._is_quantized and settings.calibration.method == "auto"
        if is_by_result and (matmuls := transformer.matmuls(source, self._costs)):
            names = {str(node.name) for node in matmuls} - pinned.keys()
            self._base = transformer.calibrate(source, names, settings.precision, self._feeds)
        elif self._is_quantized:
            self._base = quantize.calibrate(source, settings.precision, settings.calibration.method, self._feeds)
        self._base = _at_a_fitting_opset(self._base, _half_of(settings))
        higher_precision.RemoveQuantization(pinned).apply(self._base)
        self.choices = earlier or self._by_rule(pinned)

    def _feeds(self) -> Iterator[Arrays]:
        """Measured ranges can only move nodes to fp32, so fp16 may use held-out samples too."""
        reference = self._reference
        batches = holdout.with_ends(reference, self._samples, False) if self._is_quantized else reference.distinct()
        return (batch.inputs for batch in batches)

    def _by_rule(self, pinned: dict[str, str]) -> Choices:
        base, settings, in_fp32, suspects = self._base, self._settings, {}, {}
        if settings.repair:
            in_fp32 = overflow.variances(base) | overflow.angles(base)
            in_fp32 |= overflow.rankings(base, ends_in_nms=bool(self._reference.interface.nms))
        if settings.repair and settings.precision != "bf16":  # bf16 has float32's range
            peaks = activation_ranges.measure(base, self._feeds)
            in_fp32 |= overflow.epsilons(base) | overflow.beyond_fp16(base, peaks)
            suspects = {} if self._is_quantized else overflow.below_fp16(base, peaks)
        return Choices(fp32=in_fp32 | pinned, suspects=suspects, seen=sorted(self._samples) * self._is_quantized)

    def graph(self, more: frozenset[str] = frozenset()) -> ir.Model:
        """Return a new graph, with the nodes that are lifted so far and some more."""
        model, lifted, in_fp32 = self._base.clone(), more.union(self.choices.lifted), frozenset(self.choices.fp32)
        if self.is_as_trained:
            return model
        if self._is_quantized:
            higher_precision.RemoveQuantization(lifted).apply(model)
        in_fp32 = in_fp32 if self._is_quantized else in_fp32 | lifted
        (to_half := half.ConvertToHalf(_half_of(self._settings), in_fp32, self._settings.io == "fp16")).apply(model)
        self._unable |= to_half.unable
        return model

    def _low_nodes(self, model: ir.Model) -> list[str]:
        is_low = higher_precision.is_quantized if self._is_quantized else upcast.is_half
        return [str(node.name) for node in model.graph if is_low(node)]

    def repair_on_samples(self, comparator: Comparator, scored_on: str, opener: Opener) -> None:
        """Compare with the fp32 graph, as no choice of precision mends a fault of the export."""
        with tempfile.TemporaryDirectory() as folder:
            exact = nms.ending(cpu.faithful_runner(self._source.clone()), self._reference.interface)
            cases = holdout.record(self._reference, self._samples, exact, scored_on == "engine", Path(folder))
            del exact
            self.repair(comparator.on(cases), self._samples, scored_on, opener, self._settings.search)

    def repair_anew(self, comparator: Comparator, opener: Opener) -> bool:
        """Search on engines with nothing lifted. Return whether one has run; if not, the earlier choices stand."""
        earlier = self.choices
        self.choices = earlier.model_copy(update={"lifted": {}, "repair": None})
        with contextlib.suppress(BuildError, EngineError):
            self.repair_on_samples(comparator, "engine", opener)
        if not self.choices.repair or self.choices.repair.best_error is None:
            self.choices = earlier
        return self.choices is not earlier

    def repair(
        self, comparator: Comparator, samples: frozenset[int], scored_on: str, opener: Opener, settings: Search
    ) -> None:
        """Search for more nodes to lift, until the comparator's cases, which hold these samples, meet the tolerance."""
        before, total = self.choices, max(sum(self._costs.values()), 1)
        shares = {name: self._costs.get(name, 0) / total for name in self._low_nodes(self.graph())}
        with progress_bar() as bar:
            title = f"Meeting the tolerance in {self._settings.precision}"
            trials = repair.ScoredTrials(self.graph, opener, comparator, settings.time_limit, bar, title)
            lead = functools.partial(trials.first_wrong, self._source) if scored_on == "engine" else None
            products = {str(node.name) for node in self._base.graph if node.op_type in edit.MATMULS_AND_CONVS}
            searcher = search.Searcher(shares, sum(shares.values()) - settings.min_share, trials, settings, products)
            outcome = searcher.run(before.suspects, lead)
            holds = trials.confirm(frozenset(outcome.kept))
            trials.finish()
        lifted = before.lifted | {
            name: self._reason(name, own, name in trials.leads) for name, own in outcome.kept.items()
        }
        result = RepairResult(
            scored_on=scored_on,
            outcome=outcome.ending if holds else "missed",
            trials=trials.count,
            lifted_nodes=len(lifted),
            error_before=rounded(trials.errors[frozenset()]),
            best_error=rounded(trials.errors[frozenset(outcome.kept)]),
        )
        seen = sorted(samples.union(before.seen)) if outcome.kept else before.seen
        self.choices = before.model_copy(update={"lifted": lifted, "seen": seen, "repair": result})

    def _reason(self, name: str, sensitivity: float | None, is_a_lead: bool) -> str:
        if sensitivity is None and is_a_lead:
            return "the engine first differs from the float32 graph there"
        if sensitivity is None:
            usual = "it is cheap or near an end of the graph, and the error falls when it is kept"
            return self.choices.suspects.get(name, usual)
        is_broken = math.isinf(sensitivity)
        effect = "gives NaN, infinity or a wrong shape" if is_broken else f"uses {sensitivity:.0%} of max_error"
        return f"in {self._settings.precision}, its group of nodes alone {effect}"

    def result(self, model: ir.Model) -> PrecisionResult:
        """Describe a result of `graph`."""
        (halves, singles), low = _by_precision(model), set(self._low_nodes(model))
        share = flops.share(self._costs, low) if self._costs and flops.is_countable(model) else None
        products = (n for n in model.graph if n.op_type in edit.MATMULS_AND_CONVS and self._is_quantized)
        reasons = {} if self.is_as_trained else {str(n.name): "quantizing it would gain nothing" for n in products}
        reasons |= self.choices.fp32 | self._unable | self.choices.lifted

        def kept(names: Iterable[str]) -> list[KeptNode]:
            return [KeptNode(name=name, reason=reasons[name]) for name in names if name in reasons]

        result = PrecisionResult(
            low_precision_nodes=len(low if self._is_quantized else halves),
            low_precision_share=None if share is None else round(share, 4),
            fp32_nodes=kept(singles),
            repair=self.choices.repair,
            warnings=list(self._warnings(model, share)),
        )
        if self._is_quantized:
            return result.model_copy(update={"fp16_nodes": kept(name for name in halves if name not in low)})
        return result

    def _warnings(self, model: ir.Model, share: float | None) -> Iterator[str]:
        precision, choices = self._settings.precision, self.choices
        if self.is_as_trained:
            yield f"The model is quantized already, and keeps its own {precision} scales. The rest stays in fp32."
        elif not flops.is_countable(model):
            yield f"Matmuls in loops or branches stay in fp32, so little may be in {precision}."
        if choices.repair and choices.repair.outcome == "time limit":
            yield "Repair stopped at `search.time_limit`, so another machine may give another graph."
        if choices.seen and self._reference.facts.samples < 2:
            yield "There is one sample, so none is held out from calibration and repair. Add more."
        if share is not None and share < _MOSTLY:
            yield f"Only {share:.0%} of the FLOPs are in {precision}; the rest are in higher precision."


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


def _is_quantized_already(source: ir.Model, precision: str, pinned: Mapping[str, str]) -> bool:
    if (trained_in := quantize.own_precision(source)) and pinned:
        raise BadSetting(("keep_fp32",), "the model is quantized already, and is taken as it is. Remove this.")
    if trained_in not in (None, precision):
        problem = f"the model is quantized in {trained_in} already."
        raise BadSetting(("precision",), f"{problem} Ask for that, or for fp32 or fp16.")
    return bool(trained_in)
