"""Compare an engine with the source model. A missed tolerance is a verdict, and no exception."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline import paths
from pipeline.checks.reference import NO_TOP1
from pipeline.console import say, warn
from pipeline.data import raw
from pipeline.errors import BuildError
from pipeline.files import copy_file
from pipeline.graph import files
from pipeline.results import (
    ADD_SAMPLES,
    FAILED,
    UNVERIFIED,
    VERDICT,
    BuildResult,
    EngineInterface,
    ExportResult,
    PrecisionResult,
    SimplifyResult,
    Verdict,
)
from pipeline.runtime.manifest import Manifest
from pipeline.validation import advice, verdict
from pipeline.workflow.job import Job
from pipeline.workflow.key import planned
from pipeline.workflow.stamps import SKIPPED
from pipeline.workflow.steps import precision
from pipeline.workflow.steps.repair import Repairs

_REPAIRS = 3
_REPORTED_TOLERANCES = {
    "max_error",
    "max_variation_error",
    "min_accuracy",
    "min_cosine",
    "min_agreement",
    "max_accuracy_drop",
    "compare",
    "metric",
    "max_metric_drop",
}


@dataclass(frozen=True)
class History:
    """How an engine was made. A path with no ONNX graph has only `build`."""

    build: BuildResult
    graphs: Mapping[str, Path] = field(default_factory=dict)  # of `export`, `simplify` and `precision`, in order
    export: ExportResult = field(default_factory=ExportResult)
    simplify: SimplifyResult = field(default_factory=SimplifyResult)
    precision: PrecisionResult = field(default_factory=PrecisionResult)


def run(job: Job) -> None:
    engine, converted, history = (
        job.input("build"),
        job.input("precision"),
        History(job.result_of("build", BuildResult)),
    )
    if not (converted / SKIPPED).exists():
        history = History(
            history.build,
            {stage: job.input(stage) / files.MODEL for stage in ("export", "simplify", "precision")},
            job.result_of("export", ExportResult),
            job.result_of("simplify", SimplifyResult),
            job.result_of("precision", PrecisionResult),
        )
    repairs = Repairs(job) if job.key.settings.conversion else None
    if repairs and repairs.take_recorded():
        history, engine, converted = _rebuilt(history, repairs), repairs.engine, repairs.converted
    found, findings = _reach(job, engine, converted, history)
    for _ in range(_REPAIRS):
        if not (repairs and repairs.can_help(found, findings)):
            break
        if not repairs.search(found, findings):
            history = replace(history, precision=history.precision.model_copy(update=repairs.last_search()))
            break
        try:
            history, engine, converted = _rebuilt(history, repairs), repairs.engine, repairs.converted
        except BuildError as error:
            found = found.model_copy(
                update={"reason": f"{found.reason} Repair has found a graph that passes, but {error}"}
            )
            break
        found, findings = _reach(job, engine, converted, history)
    _write_validated(engine, _in_full(job, found, engine, converted, history), job.output)


def _rebuilt(history: History, repairs: Repairs) -> History:
    converted, built = repairs.build()
    graphs = {**history.graphs, "precision": repairs.converted / files.MODEL}
    return replace(history, precision=converted, build=built, graphs=graphs)


def _reach(job: Job, engine: Path, converted: Path, history: History) -> verdict.Reached:
    """Run the engine in a folder on the GPU; with none, run its graph on the CPU."""
    manifest, comparator = Manifest.load(engine), job.comparator(frozenset(precision.choices(converted).seen))
    again, on_gpu = paths.named(manifest.path).validate_again_after_jit, bool(job.key.gpu)
    images = raw.stored(job.input("reference")) if manifest.preprocessing else []
    return verdict.reach(engine, history.graphs, comparator, again, on_gpu, history.build.parsed_shapes, images)


def _in_full(job: Job, found: Verdict, engine: Path, converted: Path, history: History) -> Verdict:
    """Add the advice, and how the engine was made."""
    name, gpu, manifest = job.name, job.key.gpu, Manifest.load(engine)
    reference, tolerances = job.engine_reference(), planned(job.key.settings.tolerances)
    advised = []
    if found.status == FAILED:
        advised.append(advice.for_failure(found, history.precision, manifest.precision))
        advised.append(advice.on_discrete_choices(found, history.graphs.get("simplify")))
    needs_samples = found.status != FAILED and reference.interface.random and _is_low_precision(manifest)
    if needs_samples:
        found = found.model_copy(update={"status": UNVERIFIED})
        advised.append(f"The inputs were random, and those rarely show an overflow in low precision. {ADD_SAMPLES}")
    reason = " ".join(filter(None, (found.reason, *advised, *advice.on_weak_reference(reference.facts))))
    say(f"{name}: {found.status}: {reason}")
    steps = history.export, history.simplify, history.precision, history.build
    of_data = [text for text in reference.facts.warnings if not (tolerances.metric and text.startswith(NO_TOP1))]
    if found.gpu_decoding and found.gpu_decoding.reason:
        of_data.append(text := f"The task decodes images on the CPU, as on the GPU {found.gpu_decoding.reason}.")
        warn(text)
    last = "engine" if gpu or not history.graphs else "precision"
    return Verdict.model_validate(
        {
            **found.to_json(),
            **history.export.to_json(),
            **history.precision.to_json(),
            **history.build.model_dump(mode="json", exclude_unset=True, exclude={"parsed_shapes"}),
            "reason": reason,
            "rewrites": history.simplify.rewrites | history.build.rewrites,
            "warnings": [*of_data, *(text for step in steps for text in step.warnings)],
            "max_error": tolerances.limit(),
            "budget": tolerances.model_dump(include=_REPORTED_TOLERANCES, exclude_none=True),
            "gpu": gpu.name if gpu and found.checked_on else None,
            "source_accuracy": found.source_accuracy if found.ran or tolerances.metric else reference.facts.accuracy,
            "samples": reference.facts.samples,
            "held_out_samples": reference.facts.samples - len(precision.choices(converted).seen),
            "random_inputs": reference.interface.random,
            "needs_samples": needs_samples,
            "batch_axis": reference.interface.batch,
            "error_by_stage": {**history.simplify.errors, last: found.error},
            "interface": _interface(manifest),
            "path": manifest.path,
            "backend": manifest.backend,
            "toolchain": manifest.toolchain,
            "hashes": manifest.hashes,
            "provenance": {key: value for key, value in manifest.provenance.items() if key != "libraries"},
        }
    )


def _write_validated(engine: Path, found: Verdict, folder: Path) -> None:
    """Write a folder that loads as the engine's own does, and holds the verdict too."""
    manifest = Manifest.load(engine)
    for name in (manifest.file, *manifest.plugins, *manifest.files):
        if (engine / name).is_file() and (engine / name).resolve() != (folder / name).resolve():
            copy_file(engine / name, folder / name)
    found.save(folder / VERDICT)
    manifest.with_verdict(found).save(folder)


def _is_low_precision(manifest: Manifest) -> bool:
    """Under `precision: fp32`, a graph keeps the types that it came with."""
    return manifest.precision != "fp32" or not manifest.network.keys().isdisjoint(("float16", "bfloat16"))


def _interface(manifest: Manifest) -> EngineInterface:
    return EngineInterface(
        inputs={t.name: str(t).removeprefix(f"{t.name} ") for t in manifest.inputs},
        outputs={t.name: str(t).removeprefix(f"{t.name} ") for t in manifest.outputs},
        dims={axis: (sizes.min, sizes.max, sizes.step) for axis, sizes in manifest.dims.items()},
    )
