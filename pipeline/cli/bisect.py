"""`trt-pipeline bisect`: name the first layer at which a failed engine leaves the reference."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import paths
from pipeline.checks import graphs
from pipeline.checks.comparator import Run
from pipeline.console import say
from pipeline.data import batches, preprocess
from pipeline.errors import PipelineError, SettingsError, printable, suggest
from pipeline.graph import cpu, files
from pipeline.graph.rewrites import attention
from pipeline.paths.onnx import building
from pipeline.precision import layer_bisect, repair
from pipeline.project import params as settings
from pipeline.project import planner
from pipeline.project.layout import Layout
from pipeline.runtime import Engine
from pipeline.user import code
from pipeline.workflow import stamps
from pipeline.workflow.job import Job
from pipeline.workflow.key import Key
from pipeline.workflow.steps import precision


def run(params: Path, engine: str, on_cpu: bool, as_json: bool) -> None:
    job, build = _jobs(params, Path(engine))
    on_gpu = bool(job.key.gpu) and not on_cpu
    with code.project_context(job.workspace.root, job.key.settings.user_code()):
        found = {"engine": job.name, "checked_on": "gpu" if on_gpu else "cpu", **_examine(job, build, on_gpu)}
    say(json.dumps(found, indent=2) if as_json else found["summary"])


def _jobs(params: Path, given: Path) -> tuple[Job, Key]:
    """Return the engine's validation job and its build's key. Nothing is written."""
    loaded, layout = settings.load(params), Layout.of(params)
    name = part if (part := "/".join(given.parts[-2:])) in loaded.engines else given.name
    if name not in loaded.engines:
        raise SettingsError(f"There is no engine '{name}'. {suggest(name, loaded.engines)}")
    if not paths.named(path := loaded.engines[name].path).uses_onnx:
        raise SettingsError(f"bisect follows an ONNX graph, and {name} has `path: {path}`.")
    plan = planner.make(loaded)
    key = plan["validate", name]
    if key.skip:
        raise PipelineError(f"{name} is skipped here: {key.skip}.")
    for job in key.reads():
        if not stamps.made_by(layout.output(*job), plan[job]):
            raise PipelineError(f"The output of {plan[job]} is missing or out of date. Run `dvc repro` first.")
    return Job(key, layout, layout.local), plan["build", name]


@contextmanager
def _as_built(job: Job, on_gpu: bool) -> Iterator[Run]:
    if on_gpu:
        with Engine.load(job.input("build"), allow_failed=True) as engine:
            yield engine
    else:
        yield cpu.faithful_runner(job.input("precision") / files.MODEL)


def _examine(job: Job, build: Key, on_gpu: bool) -> dict[str, Any]:
    comparator, subject = (
        job.comparator(frozenset(precision.choices(job.input("precision")).seen)),
        "engine" if on_gpu else "graph",
    )
    reference = comparator.reference
    with _as_built(job, on_gpu) as built:
        findings = comparator(built)
    if not findings.problems:
        more = "" if on_gpu else " A fault of the engine itself shows only on a GPU."
        return _nothing(f"The {subject} meets its tolerances, so there is nothing to find.{more}")
    if findings.crash:
        return _nothing(f"The {subject} gives no outputs to follow: {findings.crash}.")
    if reference.interface.nms:
        return _nothing("Layers cannot be followed through NMS. Bisect the same engine without `postprocess`.")
    early = {stage: job.input(stage) / files.MODEL for stage in ("export", "simplify")}
    if stage := graphs.first_difference(early, comparator, "", findings):
        return _nothing(
            f"The float32 graph fails already at `{stage}`, before precision and TensorRT: {findings.problems[0]}."
        )

    worst = max(findings.batch_usage)
    batch = next(reference.only([findings.batch_usage.index(worst)]).batches())
    exact = files.load(early["simplify"])
    preprocess.FoldPreprocessing(reference.interface).apply(exact)
    if build.settings.precision != "fp32":
        attention.ClampMaskConstants().apply(exact)
    spec = job.build_spec(build).around(batches.point_of(batch.inputs, reference.interface))
    opener: layer_bisect.Opener = functools.partial(building.trial_engine, spec) if on_gpu else repair.on_cpu
    both, outputs = (exact, files.load(job.input("precision") / files.MODEL)), findings.failing_outputs
    found = layer_bisect.on_batch(both, opener, comparator, batch, worst, outputs or list(batch.outputs), _tell)
    return {"summary": _summary(found, subject), **asdict(found)}


def _nothing(summary: str) -> dict[str, Any]:
    return {"summary": summary, **asdict(layer_bisect.BisectResult(None))}


def _tell(probe: layer_bisect.Probe) -> None:
    measured = "" if probe.error is None else f", error {probe.error:.3g}"
    print(printable(f"  {probe.op_type} '{probe.node}': {probe.outcome}{measured}"), file=sys.stderr, flush=True)


def _summary(found: layer_bisect.BisectResult, subject: str) -> str:
    lines, first = [], found.first
    if first:
        error = "NaN or infinity" if first.error is None else f"error {first.error:.3g}"
        lines.append(
            f"The {subject} first leaves the reference at {first.op_type} node '{first.node}', with {error}. "
            f"In float32 its values reach {first.peak:.3g}."
        )
    for outcome, meaning in (
        ("hides the fault", "Marking any of these as an output hides the fault, so it lies in their fusion"),
        ("cannot be marked", "These cannot be marked as outputs, so the fault may start at one of them"),
    ):
        if names := [probe.node for probe in found.unseen if probe.outcome == outcome]:
            lines.append(f"{meaning}: {', '.join(names)}.")
    if not lines:
        return "Every layer that was probed is within the tolerance. The error builds up, or arises in the last cast."
    return "\n".join([*lines, f"To keep it in float32: keep_fp32: {{nodes: {json.dumps(found.suspects)}}}"])
