"""Judge an engine or a graph against the source model's outputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from pipeline.checks import measures
from pipeline.checks.accuracy import Accuracy
from pipeline.checks.measures import Gathered, Measures
from pipeline.config.engine import Tolerances
from pipeline.data import batches
from pipeline.data.batches import Batch
from pipeline.data.store import Reference
from pipeline.errors import BadSetting, PipelineError
from pipeline.runtime.manifest import Arrays
from pipeline.user import code

Run = Callable[[Arrays], Arrays]


@dataclass
class Findings:
    error: float | None = None  # the worst of all outputs; None where nothing could be measured
    outputs: dict[str, Measures] = field(default_factory=dict)
    accuracy: float | None = None
    shapes: list[dict[str, int]] = field(default_factory=list)
    crash: str | None = None
    batch_independent: bool | None = None  # None where that could not be checked
    gathered: dict[str, Gathered] = field(default_factory=dict)
    _problems: dict[tuple[str, str], tuple[float, str]] = field(default_factory=dict)

    def fail(self, kind: tuple[str, str], text: str, size: float = math.inf) -> None:
        """Keep the worst problem of each kind."""
        if size > self._problems.get(kind, (-math.inf, ""))[0]:
            self._problems[kind] = size, text

    @property
    def problems(self) -> list[str]:
        return [text for _, text in self._problems.values()]


class Judge:
    def __init__(self, reference: Reference, tolerances: Tolerances) -> None:
        assert tolerances.max_error, "defaults are filled in by the plan"
        self.reference, self._tolerances, self._max_error = reference, tolerances, tolerances.max_error
        self._compare = tolerances.compare and functools.partial(
            code.load(tolerances.compare), **tolerances.compare_args
        )

    def __call__(self, run: Run, most_samples: int | None = None) -> Findings:
        findings, accuracy = Findings(), Accuracy()
        interface = self.reference.interface
        largest: tuple[Batch, Arrays] | None = None
        for batch in self.reference.batches(most_samples):
            where = batches.describe(batch, interface)
            outputs = _attempt(run, batch.inputs, where, findings)
            if outputs is None:
                return findings
            self._check(outputs, batch.outputs, where, findings)
            accuracy.add(batch, outputs)
            if (point := batches.point_of(batch.inputs, interface)) not in findings.shapes:
                findings.shapes.append(point)
            if largest is None or batch.rows > largest[0].rows:
                largest = batch, outputs
        findings.accuracy = accuracy.value
        if self._compare and findings.error is None and not findings.problems:
            findings.fail(
                ("", "compare"), f"{self._tolerances.compare} returned None for every batch, so nothing was compared"
            )
        if largest and not findings.problems:
            self._check_independence(run, *largest, findings)
        return findings

    def _check(self, outputs: Arrays, wanted: Arrays, where: str, findings: Findings) -> None:
        for name, want in wanted.items():
            got = outputs[name]
            if fault := measures.new_nonfinite(got, want):
                findings.fail((name, "finite"), f"'{name}' {fault} on {where}")
            elif got.shape != want.shape:
                if not self._compare:
                    findings.fail(
                        (name, "shape"), f"'{name}' has shape {list(got.shape)}, not {list(want.shape)}, on {where}"
                    )
            else:
                facts = self.reference.facts.outputs[name]
                across = Measures(small_error=findings.gathered.setdefault(name, Gathered(facts)).add(got, want))
                self._check_values(name, measures.measure(got, want, facts).worst(across), where, findings)
        if self._compare:
            self._check_with_function(outputs, wanted, where, findings)

    def _check_values(self, name: str, found: Measures, where: str, findings: Findings) -> None:
        limits = self._tolerances
        findings.outputs[name] = found.worst(findings.outputs.get(name, Measures()))
        if limits.min_cosine and found.cosine < limits.min_cosine:
            text = f"'{name}' has cosine {found.cosine:.6f}, below min_cosine {limits.min_cosine:g}, on {where}"
            findings.fail((name, "cosine"), text, -found.cosine)
        if self._compare:
            return
        findings.error = max(findings.error or 0.0, found.error)
        if found.error > self._max_error:
            text = f"'{name}' has error {found.error:.3g}, above max_error {self._max_error:g}, on {where}"
            findings.fail((name, "error"), text, found.error)
        elif limits.max_small_error and found.small_error > limits.max_small_error:
            text = (
                f"the small channels of '{name}' have error {found.small_error:.3g}, above max_small_error "
                f"{limits.max_small_error:g}, on {where}"
            )
            findings.fail((name, "small"), text, found.small_error)

    def _check_with_function(self, outputs: Arrays, wanted: Arrays, where: str, findings: Findings) -> None:
        name = str(self._tolerances.compare)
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
        if size > self._max_error:
            findings.fail(
                ("", "compare"), f"{name} gives {size:.3g}, above max_error {self._max_error:g}, on {where}", size
            )

    def _check_independence(self, run: Run, batch: Batch, outputs: Arrays, findings: Findings) -> None:
        """Run the first and last sample of the largest batch again, without the others."""
        interface, facts = self.reference.interface, self.reference.facts.outputs
        axes = {name: axis for name in batch.outputs if (axis := facts[name].batch_axis) is not None}
        if not interface.batch or batch.rows < 2 or not axes or (self._compare and len(axes) < len(facts)):
            return
        least = self.reference.ranges[interface.batch].min
        alone = Findings()
        for row in (0, batch.rows - 1):
            where = f"sample {row} alone, against its result in {batches.describe(batch, interface)}"
            again = _attempt(run, batches.take_rows(batch.inputs, interface, [row] * least), where, alone)
            if again is not None:
                self._check(
                    again, {n: np.take(outputs[n], [row] * least, axis) for n, axis in axes.items()}, where, alone
                )
        findings.batch_independent = not alone.problems
        if alone.problems:
            findings.fail(
                ("", "batch"),
                f"a sample's result depends on the others in its batch: {alone.problems[0]}. If axis "
                f"'{interface.batch}' does not hold independent samples, give it another name under `inputs`",
            )


def _attempt(run: Run, inputs: Arrays, where: str, findings: Findings) -> Arrays | None:
    try:
        return run(inputs)
    except PipelineError as error:
        findings.crash = f"it cannot run {where}: {str(error).rstrip('.')}"
        findings.fail(("", "run"), findings.crash)
        return None
