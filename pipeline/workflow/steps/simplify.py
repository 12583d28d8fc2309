"""Simplify the exported graph, and check it against the source model across the range."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pipeline.checks import graphs
from pipeline.checks.findings import Findings
from pipeline.console import say, warn
from pipeline.data import guards
from pipeline.data.store import Reference
from pipeline.errors import summary
from pipeline.graph import files
from pipeline.graph import simplify as simplifier
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.results import SimplifyResult, describe_rewrites
from pipeline.workflow.job import Job

_NAMED_TENSORS = 5


@dataclass(frozen=True)
class _Attempt:
    nodes: tuple[int, int]  # before and after
    rewrites: dict[str, int]
    warnings: list[str]
    findings: Findings | None  # None where ONNX Runtime cannot load the result


def run(job: Job) -> None:
    """Write model.onnx. Where onnxsim fails or changes the results, the graph is kept as it was exported."""
    name, skipped = job.name, job.key.settings.skip_rewrites or ()
    exported, reference = job.input("export") / files.MODEL, Reference(job.input("reference"))
    guards.refuse_range(assumed := guards.load(exported.parent), reference.ranges)
    guards.save(job.output, assumed)  # an engine may have a wider range
    target, attempt, fault = job.output / files.MODEL, None, None
    try:
        attempt = _attempt(exported, target, reference, skipped, with_onnxsim=True)
    except Exception as error:
        fault = summary(error, 2)
    # The export is checked in full only to find the step to blame. If the result is right, one batch gives its figure.
    is_right = attempt is not None and graphs.is_right(attempt.findings)
    before = graphs.check_export(exported, reference.only([0]) if is_right else reference)
    if attempt and not is_right:
        fault = graphs.regression(before, attempt.findings)
    if fault or not attempt:
        attempt = _attempt(exported, target, reference, skipped, with_onnxsim=False)
        if not graphs.regression(before, attempt.findings):
            attempt.warnings.insert(0, f"onnxsim failed on this graph, which is built as exported instead: {fault}")
    for text in attempt.warnings:
        warn(text)
    say(f"{name}: {attempt.nodes[0]} nodes became {attempt.nodes[1]}.")
    if attempt.rewrites:
        say(f"{name}: {describe_rewrites(attempt.rewrites)}")
    checked = {"export": before, "simplify": attempt.findings}
    errors = {step: findings.error if findings else None for step, findings in checked.items()}
    job.save_result(SimplifyResult(errors=errors, rewrites=attempt.rewrites, warnings=attempt.warnings))


def _attempt(
    source: Path, target: Path, reference: Reference, skipped: Collection[str], with_onnxsim: bool
) -> _Attempt:
    model, warnings = files.load(source), []
    before, model = len(model.graph), simplifier.fit_for_lowering(model)
    if narrowed := simplifier.prepare(model):
        names = ", ".join(narrowed[:_NAMED_TENSORS]) + (", …" if len(narrowed) > _NAMED_TENSORS else "")
        warnings.append(f"TensorRT has no float64, so {len(narrowed)} tensors are narrowed to float32: {names}.")
    rewrites = simplifier.lower(model, skipped)
    if with_onnxsim:
        model = simplifier.simplified(model)
        rewrites += simplifier.lower(model, skipped)  # more shapes and constants are known now
    warnings += filter(None, (rewrite_named(name).warning for name in rewrites))
    files.save(model, target)
    nodes = before, len(model.graph)
    del model  # the check loads its own copy of the weights
    return _Attempt(nodes, dict(rewrites), warnings, graphs.check(target, reference))
