"""Compare an engine with the source model. A missed tolerance is a verdict, and no exception."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline import paths
from pipeline.checks.reference import NO_TOP1
from pipeline.console import say, warn
from pipeline.data import holdout, raw
from pipeline.files import copy_file
from pipeline.graph import files
from pipeline.paths.base import BuildInputs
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
from pipeline.workflow.stamps import REPAIRED, SKIPPED
from pipeline.workflow.steps import build, precision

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
    found = _validate(job, engine, converted, history)
    if (
        job.key.settings.conversion
        and found.first_difference == "engine"
        and {"shape", "run"}.isdisjoint(found.failed_checks)
    ):
        say(f"{job.name}: its graph is right on the CPU, so it is now repaired on the GPU.")
        found, engine = _repair(job, history), job.output
    _write_validated(engine, found, job.output)


def _repair(job: Job, history: History) -> Verdict:
    """Convert and build again, with each trial scored as an engine. The result goes into this job's own output."""
    first = Manifest.load(job.input("build"))
    hashes = {name: digest for name, digest in first.hashes.items() if name not in ("engine", "onnx", "onnx_data")}
    provenance = {**first.provenance, "repaired_from": first.hashes["engine"]}
    spec = replace(job.build_spec(job.key), hashes=hashes, provenance=provenance)
    with tempfile.TemporaryDirectory() as scratch:
        graph = Path(scratch, files.MODEL)
        history = replace(history, precision=precision.write(job, graph.parent))
        built = build.write(spec, BuildInputs(job.input("build"), graph, job.snapshot, job.comparator), job.output)
        converted = shutil.copytree(scratch, job.output / REPAIRED)
    history = replace(history, build=built, graphs={**history.graphs, "precision": converted / files.MODEL})
    return _validate(job, job.output, converted, history)


def _validate(job: Job, engine: Path, converted: Path, history: History) -> Verdict:
    """Run the engine in a folder on the GPU; with none, run its graph on the CPU."""
    name, gpu, comparator = job.name, job.key.gpu, job.comparator(holdout.load_seen(converted))
    manifest, reference, tolerances = Manifest.load(engine), comparator.reference, comparator.tolerances
    again = paths.named(manifest.path).validate_again_after_jit
    images = raw.stored(job.input("reference")) if manifest.preprocessing else []
    found = verdict.reach(engine, history.graphs, comparator, again, bool(gpu), history.build.parsed_shapes, images)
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
            "held_out_samples": reference.facts.samples - len(comparator.seen),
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
