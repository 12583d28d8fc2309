"""Check the graphs on the way to an engine, on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pipeline.checks import failures
from pipeline.checks.comparator import Comparator, Run
from pipeline.checks.findings import Findings
from pipeline.config.tolerances import Tolerances
from pipeline.data import pixels
from pipeline.data.batches import without_repeats
from pipeline.data.interface import Interface
from pipeline.data.store import Reference
from pipeline.detection import nms
from pipeline.errors import ShapeError
from pipeline.graph import cpu, files, lint

_SAMPLES = 64  # enough to catch a broken graph; validation uses them all
_HARMLESS_ERROR = 1e-4


def check(path: Path, reference: Reference) -> Findings | None:
    """Check a graph as an fp32 engine would be. None means that ONNX Runtime cannot load it."""
    try:
        run = cpu.faithful_runner(path)
    except cpu.CannotRun:
        return None
    return Comparator(reference.without_tuned(), Tolerances().with_defaults("fp32"))(without_repeats(run), _SAMPLES)


def is_right(findings: Findings | None) -> bool:
    """Whether a graph matches the source model as closely as float32 allows."""
    return findings is not None and not findings.problems and (findings.error or 0) <= _HARMLESS_ERROR


def check_export(path: Path, reference: Reference) -> Findings | None:
    """Check an exported graph, and refuse one that has a size built in. Other differences are for validation."""
    findings, batch = check(path, reference), reference.interface.batch
    if findings and findings.problems:
        lint.refuse_random_numbers(files.load(path))
    symptoms = [*(findings.problems if findings else ()), *_lost_batch(reference)]
    reshapes = lint.batch_fixing_reshapes(files.load(path), batch) if batch and symptoms else []
    if reshapes:
        listed = "".join(f"\n  {text}" for text in reshapes)
        raise ShapeError(
            f"The graph has a batch size built in, though the batch axis '{batch}' is dynamic: {symptoms[0]}.{listed}\n"
            "Reshape with the input's own batch size (x.reshape(x.shape[0], -1)) and export again, or fix the "
            f"axis with `dims: {{{batch}: 1}}`."
        )
    if findings and findings.crash:
        raise ShapeError(
            f"The exported graph has a size built in: {findings.crash}.\nRemove Python branches and int() calls on "
            "shapes from the model, try the other PyTorch `exporter`, or narrow the model's `dims`."
        )
    return findings


def _lost_batch(reference: Reference) -> list[str]:
    """Describe the outputs that should follow the batch size and do not. One of several may be a total."""
    batch, facts = reference.interface.batch, reference.facts.outputs
    if not batch or reference.ranges[batch].max == 1:
        return []
    lost = [tensor for tensor in reference.interface.outputs if facts[tensor.name].batch_axis is None]
    return [f"'{t.name}' has no row per sample" for t in lost if batch in t.shape or len(lost) == len(facts)]


def regression(before: Findings | None, after: Findings | None) -> str | None:
    """Say how a rewrite made a graph worse, if it did."""
    if before is None:
        return None
    if after is None:
        return "ONNX Runtime cannot load the result"
    if after.problems and not before.problems:
        return after.problems[0]
    if (after.error or 0) > max(10 * (before.error or 0), _HARMLESS_ERROR):
        return f"the error grows from {before.error:.2g} to {after.error:.2g}"
    return None


def first_difference(graphs: Mapping[str, Path], comparator: Comparator, last: str, found: Findings) -> str:
    """Return the stage from which on every graph fails, as the result of the `last` one has."""
    cases = failures.worst(comparator.reference, found)
    for stage, path in reversed(list(graphs.items())):
        try:
            run: Run = cpu.faithful_runner(path)
        except cpu.CannotRun:
            continue
        run = run if stage == "precision" else _on_model_inputs(run, comparator.reference.interface)
        if not (comparator.on(cases).one_by_one(run) if cases else comparator(run)).problems:
            break
        last = stage
    return last


def _on_model_inputs(run: Run, interface: Interface) -> Run:
    """Adapt a graph from before `preprocess` and `postprocess` were added."""
    return nms.ending(lambda feed: run(pixels.to_model(feed, interface)), interface)
