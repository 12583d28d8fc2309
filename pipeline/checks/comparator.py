"""Compare an engine or a graph with the source model's outputs."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from pipeline.checks import measures, task_measures, ties, top1
from pipeline.checks.accuracy import Accuracy, ClearDrop
from pipeline.checks.findings import Findings
from pipeline.checks.measures import Gathered, Measures
from pipeline.checks.metric import Metric
from pipeline.checks.variation import Variation
from pipeline.config.tolerances import DEFAULT_ACCURACY_DROP, OTHERS, Tolerances
from pipeline.data import batches
from pipeline.data.batches import SAMPLES, Batch
from pipeline.data.store import Reference
from pipeline.detection import nms
from pipeline.errors import BadSetting, PipelineError, suggest
from pipeline.runtime.manifest import Array, Arrays
from pipeline.user import code

Run = Callable[[Arrays], Arrays]


class Comparator:
    """Every sample must meet the tolerances. Those in `seen` shaped the graph, so rates are taken over the others."""

    def __init__(
        self,
        reference: Reference,
        tolerances: Tolerances,
        seen: frozenset[int] = frozenset(),
        compare: Callable[..., object] | None = None,
        metric: Callable[..., object] | None = None,
    ) -> None:
        """`compare` and `metric` are the functions that `tolerances` names, where the caller has them already."""
        self.reference, self.tolerances, self.seen = reference, tolerances, seen
        self._seen = seen if len(seen) < reference.facts.samples else frozenset()
        self._compare = tolerances.compare and functools.partial(
            compare or code.load(tolerances.compare), **tolerances.compare_args
        )
        self._metric = (metric or code.load(tolerances.metric)) if tolerances.metric else None
        self._nms = nms.settings_of(reference.interface)
        self._top1 = top1.outputs_checked(reference, tolerances)
        needing_labels = ("metric", "min_accuracy", "max_accuracy_drop")
        setting = next((name for name in needing_labels if getattr(tolerances, name) is not None), None)
        self._few_labels = reference.facts.too_few_labels(as_classes=not tolerances.metric)
        if setting and self._few_labels:
            advice = "Label at least nine in ten, or leave the others out. Those outside `dims` lose their labels."
            raise BadSetting(("validate", setting), f"{self._few_labels}. {advice}")
        self._unbounded: set[str] = set()  # top-1 or a metric replaces a limit that does not name the output
        if isinstance(tolerances.max_error, dict):
            replaced = reference.facts.outputs if self._metric else self._top1 if tolerances.bounds_top1 else ()
            self._unbounded = set(replaced) - tolerances.max_error.keys()
            for name in sorted(tolerances.max_error.keys() - {OTHERS, *reference.facts.outputs}):
                problem = f"the model has no output '{name}'. {suggest(name, reference.facts.outputs)}"
                raise BadSetting(("validate", "max_error", name), problem)

    def on(self, reference: Reference) -> Comparator:
        """Return the same comparator for other batches."""
        other = copy.copy(self)
        other.reference, other._seen = reference, frozenset()
        other.tolerances = self.tolerances.model_copy(update={"min_accuracy": None})  # no repair betters the source
        return other

    def __call__(self, run: Run, most_samples: int | None = None) -> Findings:
        findings, largest = self._run(run, most_samples, math.inf)
        if self._compare and findings.error is None and not findings.problems:
            findings.fail(
                ("", "compare"), f"{self.tolerances.compare} returned None for every batch, so nothing was compared"
            )
        for setting in ("max_accuracy_drop", "max_metric_drop"):
            most, best = getattr(self.tolerances, setting), findings.source_accuracy
            if most and best is not None and 0 <= best <= most:
                own = f"score is {best:.4g}" if self._metric else f"accuracy is {best:.2%}"
                problem = f"the source model's own {own}, so no engine could miss this. Check the `labels`."
                raise BadSetting(("validate", setting), problem)
        if most_samples is None and not findings.problems:
            self.check_steps(run, findings)
        if largest and not findings.problems and not self.reference.interface.mixes_samples:
            self._check_independence(run, *largest, findings)
        return findings

    def one_by_one(self, run: Run) -> Findings:
        """Check each batch and step, and no rate over the samples."""
        findings = Findings()
        for batch in self.reference.batches():
            if (outputs := attempt(run, batch.inputs, "", findings)) is not None:
                self.check(outputs, batch, "", findings)
        self.check_steps(run, findings)
        return findings

    def score(self, run: Run, give_up_at: float = math.inf) -> Findings:
        """Measure against the tolerances alone, and stop once more than a share of one is used."""
        findings = self._run(run, None, give_up_at)[0]
        if math.isfinite(findings.usage):
            self.check_steps(run, findings, give_up_at)
        return findings

    def _run(
        self, run: Run, most_samples: int | None, give_up_at: float
    ) -> tuple[Findings, tuple[Batch, Arrays] | None]:
        """Return the findings, and the largest batch with its outputs."""
        findings, named = Findings(), self.tolerances.top1_outputs
        accuracy, source = Accuracy(named), Accuracy(named)
        classes = [top1.Top1(self.reference, name, self.tolerances.top1_axis) for name in self._top1]
        interface, first = self.reference.interface, 0
        largest: tuple[Batch, Arrays] | None = None
        ends, facts = top1.Ends(), self.reference.facts.outputs
        drop = ClearDrop(facts, self.tolerances)
        metric = self._metric and Metric(self._metric, self.tolerances, self.reference)
        variations = {name: Variation(facts[name]) for name in facts if self._variation_limit(name)}
        for number, batch in zip(self.reference.numbers, self.reference.batches(most_samples), strict=False):
            where = batches.describe(batch, interface)
            outputs = attempt(run, batch.inputs, where, findings)
            if outputs is None:
                return findings, None
            with findings.of_case(findings.failed_batches, number):
                findings.batch_usage.append(self.check(outputs, batch, where, findings))
            if findings.usage > give_up_at:
                return findings, None
            ends.add(batch, {name: findings.latest.get(name, 0) for name in self._unbounded}, where)
            if batch.role == SAMPLES:
                unseen = [row for row in range(batch.rows) if first + row not in self._seen]
                first += batch.rows
                source.add(batch, batch.outputs, unseen)
                accuracy.add(batch, outputs, unseen)
                drop.add(batch, outputs, unseen)
                for counted in classes:
                    counted.add(batch, outputs, unseen)
                if metric and math.isfinite(findings.usage):
                    metric.add(batch, outputs, unseen)
                for name, variation in variations.items():
                    variation.add(outputs[name], batch.outputs[name], batch.rows)
            if (point := batches.point_of(batch.inputs, interface)) not in findings.shapes:
                findings.shapes.append(point)
            if largest is None or batch.rows > largest[0].rows:
                largest = batch, outputs
        findings.accuracy, findings.source_accuracy = accuracy.value, source.value
        if classes and (own := classes[0].accuracy) is not None:  # this follows `top1_axis` too
            findings.accuracy, findings.source_accuracy = own, classes[0].source_accuracy
        for counted in classes:
            self._check_top1(counted, findings)
        if metric and math.isfinite(findings.usage):
            metric.check(findings)
        elif metric or self._few_labels:
            findings.accuracy = findings.source_accuracy = None
        if not (self.tolerances.bounds_top1 or self._compare or metric):
            limit = f"the default max_accuracy_drop {DEFAULT_ACCURACY_DROP:g}"
            text = f"accuracy drops by {drop.value:.4f}, near-ties aside, above {limit}"
            findings.spend(("", "accuracy"), drop.value, DEFAULT_ACCURACY_DROP, text)
        for name, variation in variations.items():
            self._check_variation(name, variation, findings)
        for name, error, allowed, where in ends.beside_samples(self.tolerances):
            text = f"'{name}' has error {error:.3g} on {where}, far above that of the samples, which are scored"
            findings.spend((name, "ends"), error, allowed, text)
        return findings, largest

    def _variation_limit(self, name: str) -> float:
        """What replaces `max_error` also replaces this check's default."""
        replaced = (
            self._compare or self._nms or name in self._unbounded
        ) and self.tolerances.max_variation_error is None
        return 0 if replaced else self.tolerances.variation_limit(name)

    def _check_variation(self, name: str, variation: Variation, findings: Findings) -> None:
        (error, part), most = variation.worst(self.tolerances.limit(name)), self._variation_limit(name)
        if name not in findings.failing_outputs:  # or it would only repeat a plainer finding
            text = (
                f"{part}'{name}' does not follow the input: its error is {error:.0%} of its variation over the "
                f"samples, above max_variation_error {most:g}"
            )
            findings.spend((name, "variation"), error, most, text)

    def _check_top1(self, counted: top1.Top1, findings: Findings) -> None:
        limits, name, missed, drop = self.tolerances, counted.name, counted.disagreement, counted.accuracy_drop
        if missed is None:
            return
        findings.agreement = min(1 - missed, 1 if findings.agreement is None else findings.agreement)
        if (least := limits.min_agreement) is not None:
            text = f"'{name}' agrees on {1 - missed:.2%} of top-1 classes, below min_agreement {least:g}"
            findings.spend((name, "agreement"), missed, 1 - least, text)
        if self._metric:  # `min_accuracy` is then of that
            return
        for setting in ("max_accuracy_drop", "min_accuracy"):
            if getattr(limits, setting) is not None and drop is None:
                problem = f"the data has no `labels` with one class index for each of '{name}'. Add them."
                raise BadSetting(("validate", setting), problem)
        if (own := counted.accuracy) is not None and own < (limits.min_accuracy or 0):
            findings.fail(
                (name, "min_accuracy"),
                f"the accuracy of '{name}' is {own:.2%}, below min_accuracy {limits.min_accuracy:g}",
            )
        if (most := limits.max_accuracy_drop) is not None and drop is not None:
            text = f"the accuracy of '{name}' drops by {drop:.4f}, above max_accuracy_drop {most:g}"
            findings.spend((name, "accuracy"), drop, most, text)

    def check(self, outputs: Arrays, batch: Batch, where: str, findings: Findings) -> float:
        """Check one batch. Return its largest error as a share of the tolerance, whether or not that one applies."""
        usage, task = 0.0, self.reference.interface.task
        wanted = {name: array for name, array in batch.outputs.items() if name != nms.CANDIDATES}
        read = task_measures.without_padding(task, batch.inputs, outputs, wanted)
        by_task = {} if self._nms else task_measures.of(task, read, wanted, self.reference.facts.outputs)
        for name, want in wanted.items():
            got = read[name]
            if fault := measures.new_nonfinite(got, want):
                findings.fail((name, "finite"), f"'{name}' {fault} on {where}")
                usage = math.inf
            elif got.shape != want.shape:
                if not self._compare:
                    findings.fail(
                        (name, "shape"), f"'{name}' has shape {list(got.shape)}, not {list(want.shape)}, on {where}"
                    )
                    usage = math.inf
            elif not self._nms:
                facts = self.reference.facts.outputs[name]
                got = self._without_near_ties(got, want, wanted)
                across = Measures(small_error=findings.gathered.setdefault(name, Gathered(facts)).add(got, want))
                found = (by_task.get(name) or measures.measure(got, want, facts)).worst(across)
                self._check_values(name, found, where, findings)
                limit = self.tolerances.limit(name)
                usage = max(
                    usage, found.error / limit, found.small_error / (self.tolerances.small_limit(limit) or math.inf)
                )
        if self._nms and not usage:
            found = Measures(error=nms.error(outputs, batch.outputs, self._nms))
            self._check_values(nms.BOXES, found, where, findings)
            usage = found.error / self.tolerances.limit(nms.BOXES)
        if self._compare:
            self._check_with_function(outputs, wanted, where, findings)
        return usage

    def check_same(self, outputs: Arrays, earlier: Batch, where: str, findings: Findings) -> None:
        """Check two results of one engine against each other. No top-1 tolerance excuses a difference between them."""
        self._strict().check(outputs, earlier, where, findings)

    def _strict(self) -> Comparator:
        strict = copy.copy(self)
        strict._unbounded = set()
        return strict

    def _without_near_ties(self, got: Array, want: Array, wanted: Arrays) -> Array:
        """An index that another output's scores explain may differ where those nearly tie."""
        for name, scores in wanted.items() if want.dtype.kind in "iu" else ():
            if scores.dtype.kind == "f" and not np.array_equal(got, want):
                scale = self.reference.facts.outputs[name].scale
                got = ties.without_near_ties(got, want, scores, scale, self.tolerances.limit(name))
        return got

    def _check_values(self, name: str, found: Measures, where: str, findings: Findings) -> None:
        findings.outputs[name] = found.worst(findings.outputs.get(name, Measures()))
        if least := self.tolerances.min_cosine:
            text = f"'{name}' has cosine {found.cosine:.6f}, below min_cosine {least:g}, on {where}"
            findings.spend((name, "cosine"), 1 - found.cosine, 1 - least, text)
        if self._compare:
            return
        findings.error = max(findings.error or 0.0, found.error)
        limit, findings.latest[name] = self.tolerances.limit(name), found.error
        if name not in self._unbounded:
            text = f"'{name}' has error {found.error:.3g}, above max_error {limit:g}, on {where}"
            findings.spend((name, "error"), found.error, limit, text)
        small = self.tolerances.max_small_error if name in self._unbounded else self.tolerances.small_limit(limit)
        if small and (found.error <= limit or name in self._unbounded):
            text = (
                f"the small channels of '{name}' have error {found.small_error:.3g}, above max_small_error "
                f"{small:g}, on {where}"
            )
            findings.spend((name, "small"), found.small_error, small, text)

    def _check_with_function(self, outputs: Arrays, wanted: Arrays, where: str, findings: Findings) -> None:
        name = str(self.tolerances.compare)
        result: Any
        with code.blaming(name):
            try:
                assert self._compare
                result = self._compare(*({k: v.copy() for k, v in side.items()} for side in (outputs, wanted)))
            except AssertionError as error:
                findings.fail(("", "compare"), f"{name} rejects {where}: {error}")
                return
        if result is None:
            return
        if isinstance(result, bool | np.bool_):
            result = 0.0 if result else math.inf
        if not isinstance(result, Real):
            raise BadSetting(
                ("validate", "compare"), f"it returned {result!r}. Return an error as a number, or a bool."
            )
        if not math.isfinite(size := float(result)):
            findings.fail(("", "compare"), f"{name} rejects {where}")
            return
        findings.error = max(findings.error or 0.0, size)
        limit = self.tolerances.limit()
        findings.spend(("", "compare"), size, limit, f"{name} gives {size:.3g}, above max_error {limit:g}, on {where}")

    def fault_of_the_reference(self) -> Findings:
        """Compare the source model's outputs with themselves. What fails then is no fault of an engine."""
        stored = self.reference.batches()
        return self._run(lambda _: next(stored).outputs, None, math.inf)[0]

    def check_steps(
        self, run: Run, findings: Findings, give_up_at: float = math.inf, keeps_state: bool = False
    ) -> None:
        """Feed `run` its own state, so that errors add up as they will in use. No rate excuses an error here."""
        feed: Arrays = {}
        state, facts, strict, since = self.reference.interface.state, self.reference.facts.outputs, self._strict(), 0
        variations = {name: Variation(facts[name]) for name in facts if strict._variation_limit(name)}
        for number, (inputs, stored) in zip(self.reference.step_numbers, self.reference.steps(), strict=True):
            feed, since = feed | inputs, since + 1 if state.keys().isdisjoint(inputs) else 1
            if (outputs := attempt(run, feed, where := f"step {since} of a sequence", findings)) is None:
                return
            wanted = {name: array for name, array in stored.items() if name in outputs}
            with findings.of_case(findings.failed_steps, number):
                strict.check(outputs, Batch(SAMPLES, feed, outputs=wanted), where, findings)
            if findings.usage > give_up_at:
                return
            for name in variations.keys() & wanted.keys():
                axis = facts[name].batch_axis
                variations[name].add(outputs[name], wanted[name], 1 if axis is None else wanted[name].shape[axis])
            feed = {name: array for name, array in feed.items() if name not in state}
            feed |= {} if keeps_state else {name: outputs[output] for name, output in state.items()}
        for name, variation in variations.items() if since else ():
            strict._check_variation(name, variation, findings)

    def _check_independence(self, run: Run, batch: Batch, outputs: Arrays, findings: Findings) -> None:
        """Run the first and last sample of the largest batch again, without the others."""
        interface, facts = self.reference.interface, self.reference.facts.outputs
        axes = {name: axis for name in facts if (axis := facts[name].batch_axis) is not None}
        if not interface.batch or batch.rows < 2 or not axes or (self._compare and len(axes) < len(facts)):
            return
        least = self.reference.ranges[interface.batch].min
        alone = Findings()
        for row in (0, batch.rows - 1):
            where = f"sample {row} alone, against its result in {batches.describe(batch, interface)}"
            inputs = batches.take_rows(batch.inputs, interface, [row] * least)
            if (again := attempt(run, inputs, where, alone)) is not None:
                before = {name: np.take(outputs[name], [row] * least, axis) for name, axis in axes.items()}
                self.check_same(again, Batch(SAMPLES, inputs, outputs=before), where, alone)
        findings.batch_independent = not alone.problems
        if alone.problems:
            findings.fail(
                ("", "batch"),
                f"a sample's result depends on the others in its batch: {alone.problems[0]}. If axis "
                f"'{interface.batch}' does not hold independent samples, give it another name under `inputs`",
            )


def attempt(run: Run, inputs: Arrays, where: str, findings: Findings) -> Arrays | None:
    try:
        return run(inputs)
    except PipelineError as error:
        findings.crash = f"it cannot run {where}: {str(error).rstrip('.')}"
        findings.fail(("", "run"), findings.crash)
        return None
