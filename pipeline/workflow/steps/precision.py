"""Write the graph that TensorRT is given, in the engine's precision."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

import onnx_ir as ir

from pipeline.building import parser
from pipeline.checks.comparator import Run
from pipeline.config.precision import PrecisionSettings
from pipeline.console import say, warn
from pipeline.data import guards, preprocess
from pipeline.detection import postprocess
from pipeline.files import read_json_object
from pipeline.graph import files
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.paths.build_spec import BuildSpec
from pipeline.paths.onnx import building
from pipeline.precision import quantize, repair
from pipeline.precision.conversion import Choices, Conversion
from pipeline.precision.layer_bisect import Opener
from pipeline.results import PrecisionResult
from pipeline.runtime import trt
from pipeline.workflow.host import Host
from pipeline.workflow.job import Job
from pipeline.workflow.key import Key, planned

CHOICES = "choices.json"


def run(job: Job) -> None:
    """Write model.onnx. Where this machine has the backend, what that cannot build is refused before any repair."""
    settings, reference = planned(job.key.settings.conversion), job.engine_reference()
    guards.refuse_range(guards.load(job.input("simplify")), reference.ranges)
    model = source(job)
    if settings.precision == "fp32":
        _save(job, model, job.output)
        return
    if build := job.build_spec(key) if (key := _build_key(job)) else None:
        _refuse_what_cannot_be_built(model, settings, build)
    converted = Conversion(model, settings, reference)
    if settings.repair and not converted.is_as_trained:
        on_engines = build if settings.repair == "engine" else None
        converted.repair_on_samples(job.comparator(), "engine" if on_engines else "cpu", opener(job, on_engines))
    job.save_result(write(job, converted, job.output))


def source(job: Job) -> ir.Model:
    """Return the float32 graph, with the engine's inputs."""
    model = files.load(job.input("simplify") / files.MODEL)
    preprocess.FoldPreprocessing(job.engine_reference().with_output_axes()).apply(model)
    return model


def opener(job: Job, build: BuildSpec | None) -> Opener:
    """Return how repair runs a trial: as an engine that is built so, or else on the CPU."""

    def opened(model: ir.Model) -> AbstractContextManager[Run]:
        model = _with_nms(job, model)
        return building.trial_engine(build, model) if build else repair.on_cpu(model)

    return opened


def write(job: Job, converted: Conversion, folder: Path) -> PrecisionResult:
    result = converted.result(model := converted.graph())
    _save(job, model, folder)
    converted.choices.save(folder / CHOICES)
    for text in result.warnings:
        warn(text)
    share = "" if result.low_precision_share is None else f" ({result.low_precision_share:.1%} of the FLOPs)"
    low = f"{result.low_precision_nodes} nodes in {job.key.settings.engine_precision}{share}"
    say(f"{job.name}: {low}, {len(result.fp32_nodes)} kept in fp32.")
    return result


def choices(folder: Path) -> Choices:
    return Choices.model_validate(read_json_object(folder / CHOICES))


def _with_nms(job: Job, model: ir.Model) -> ir.Model:
    half_io = planned(job.key.settings.conversion).io == "fp16"
    return postprocess.AppendNms(job.engine_reference().with_output_axes(), half_io=half_io).apply(model).model


def _save(job: Job, model: ir.Model, folder: Path) -> None:
    job.engine_reference().with_output_axes().save(folder)
    files.save(_with_nms(job, model), folder / files.MODEL)


def _build_key(job: Job) -> Key | None:
    """Return a key with the build's settings, if this machine has that backend. This step does not need it."""
    if job.key.settings.build:
        return job.key
    key = job.workspace.recorded("build", job.name)
    if not key or not (build := key.settings.build):
        return None
    host = Host(job.workspace.memo)
    as_planned = all(host.version(library) == version for library, version in key.libraries.items())
    return key if as_planned and not host.cannot_build(build.backend) else None


def _refuse_what_cannot_be_built(model: ir.Model, settings: PrecisionSettings, build: BuildSpec) -> None:
    backend = trt.load(build.settings.backend)
    if not build.settings.plugins:
        model = model.clone()
        for name in ("fixed-nms", "roi-align"):  # these take operators away
            if name in backend.spec.parser(backend.version).rewrites:
                rewrite_named(name).apply(model)
        parser.refuse_operators(backend, list(model.graph.all_nodes()), or_plugins=True)
    if settings.precision == "int8" and (reason := backend.spec.why_no_int8_convolutions(backend.version)):
        quantize.refuse_int8_convolutions(model, settings.keep_fp32, reason)
