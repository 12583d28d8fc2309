"""Give an engine its status: on a GPU by running it, and otherwise by running its graph on the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from pipeline import backends
from pipeline.checks import graphs
from pipeline.checks.comparator import Comparator
from pipeline.checks.findings import Findings
from pipeline.checks.measures import rounded
from pipeline.data import batches
from pipeline.data.batches import without_repeats
from pipeline.errors import EngineError
from pipeline.files import hash_file
from pipeline.graph import cpu
from pipeline.results import FAILED, PASSED, UNVERIFIED, OutputError, ParsedShapes, Status, Verdict
from pipeline.runtime import Engine, compatibility
from pipeline.runtime import manifest as manifests
from pipeline.runtime.manifest import Manifest
from pipeline.speed import padding, splitting, timing
from pipeline.validation import call_order, gpu_decoding


class Reached(NamedTuple):
    verdict: Verdict
    findings: Findings


def reach(
    folder: Path,
    stages: Mapping[str, Path],
    comparator: Comparator,
    again_after_jit: bool,
    on_gpu: bool,
    parsed: Sequence[ParsedShapes] = (),
    images: Sequence[Path] = (),
) -> Reached:
    """Check the engine in a folder.

    `stages` holds the graphs that led to it, in order, if any did, and `images` the files of a task's samples.
    """
    manifest, names = Manifest.load(folder), list(stages)
    try:
        compatibility.read_engine(folder, manifest)
    except EngineError as error:
        return _verdict(FAILED, str(error).replace(str(folder), "."), first_difference="engine")
    if names and hash_file(stages[names[-1]]) != manifest.hashes["onnx"]:
        return _verdict(FAILED, "The engine was built from another graph. Run `dvc repro`.", first_difference="engine")
    if on_gpu:
        with Engine.load(folder, pad=False, allow_failed=True) as engine:
            findings = comparator(engine)
            if again_after_jit and backends.named(manifest.backend).compiles_at_run_time and not findings.problems:
                timing.wait_until_idle()  # later calls run the kernels that are being compiled now
                findings = comparator(engine)
            if not findings.problems and not manifest.hosted and manifest.state:
                comparator.check_steps(engine.session(), findings, keeps_state=True)
            if not findings.problems and not manifest.hosted:
                _find_shortcuts(engine, comparator, findings)
                findings.gpu_decoding = gpu_decoding.check(engine, images, comparator)
            if not findings.problems:
                call_order.check(folder, engine, comparator, findings)
        names.append("engine")
    elif (findings := _misread_shapes(parsed, comparator)).problems:
        stage = graphs.first_difference(stages, comparator, "engine", findings)
        problems = "; ".join(findings.problems)
        problems = problems if stage == "engine" else problems.replace("TensorRT gives", "The graph gives")
        reason = f"{problems}. The difference first appears at: {stage}."
        return _verdict(FAILED, reason, first_difference=stage, failed_checks=["shape"])
    elif not names:
        reason = f"It is built, and nothing has checked it: {manifest.path} has no graph for the CPU."
        return _verdict(UNVERIFIED, reason)
    else:
        try:
            findings = comparator(run := without_repeats(cpu.faithful_runner(stages[names[-1]])))
            if not findings.problems:
                findings.padding = padding.check(run, manifest, comparator, findings, timed=False)
        except cpu.CannotRun as error:
            if manifest.plugins:
                return _verdict(UNVERIFIED, "It is built, and nothing has checked it: its plugins need a GPU.")
            return _verdict(FAILED, f"Only a GPU can check this engine: ONNX Runtime cannot load its graph ({error}).")
    *earlier, last = names
    if findings.problems and (own := comparator.fault_of_the_reference()).problems:
        reason = f"The source model's own outputs fail, so no engine could pass: {'; '.join(own.problems)}."
        return _verdict(FAILED, reason, "gpu" if on_gpu else "cpu", findings, "reference")
    if findings.problems:
        stage = graphs.first_difference({name: stages[name] for name in earlier}, comparator, last, findings)
        reason = f"{'; '.join(findings.problems)}. The difference first appears at: {stage}."
        return _verdict(FAILED, reason, "gpu" if on_gpu else "cpu", findings, stage)
    if on_gpu:
        return _verdict(PASSED, "The engine met its tolerances on the GPU.", "gpu", findings)
    return _verdict(UNVERIFIED, "Its graph met the tolerances on the CPU; no GPU has run the engine.", "cpu", findings)


def _find_shortcuts(engine: Engine, comparator: Comparator, findings: Findings) -> None:
    """Find what the runtime may do to make this engine's calls faster."""
    manifest, reference = engine.manifest, comparator.reference
    findings.padding = padding.check(engine, manifest, comparator, findings, timed=True)
    if findings.batch_independent:
        manifest = replace(manifest, findings=manifests.Shortcuts(reference.interface.batch))
        findings.split_batches = splitting.check(engine, manifest, reference)


def _misread_shapes(parsed: Sequence[ParsedShapes], comparator: Comparator) -> Findings:
    """Compare the shapes that TensorRT has worked out with the source model's. That needs no GPU."""
    findings, reference = Findings(), comparator.reference
    for batch in reference.batches(most_samples=1):
        point = batches.point_of(batch.inputs, reference.interface)
        for name, shape in next((entry.outputs for entry in parsed if entry.sizes == point), {}).items():
            want = list(batch.outputs[name].shape)
            if len(shape) != len(want) or any(size not in (-1, other) for size, other in zip(shape, want, strict=True)):
                where = batches.describe(batch, reference.interface)
                findings.fail((name, "shape"), f"TensorRT gives '{name}' the shape {shape}, not {want}, on {where}")
    return findings


def _verdict(
    status: Status,
    reason: str,
    checked_on: Literal["gpu", "cpu"] | None = None,
    findings: Findings | None = None,
    first_difference: str | None = None,
    failed_checks: Sequence[str] = (),
) -> Reached:
    found = findings or Findings()
    outputs = {
        name: OutputError(error=rounded(m.error), small_error=rounded(m.small_error), cosine=rounded(m.cosine, 9))
        for name, m in found.outputs.items()
    }
    verdict = Verdict(
        status=status,
        reason=reason,
        error=rounded(found.error),
        checked_on=checked_on,
        ran=findings is not None and not found.crash,
        first_difference=first_difference,
        failed_checks=[*failed_checks, *found.failed_checks],
        accuracy=found.accuracy,
        source_accuracy=found.source_accuracy,
        agreement=found.agreement,
        batch_independent=found.batch_independent,
        padding=found.padding,
        split_batches=found.split_batches,
        gpu_decoding=found.gpu_decoding,
        outputs=outputs,
        shapes=found.shapes,
    )
    return Reached(verdict, found)
