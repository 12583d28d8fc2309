"""Write the graph that TensorRT is given, in the engine's precision."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from pathlib import Path

import onnx_ir as ir

from pipeline.building import parser
from pipeline.checks.comparator import Run
from pipeline.config.precision import PrecisionSettings
from pipeline.console import say, warn
from pipeline.data import guards, holdout, preprocess
from pipeline.detection import postprocess
from pipeline.graph import files
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.paths.build_spec import BuildSpec
from pipeline.paths.onnx import building
from pipeline.precision import conversion, quantize, repair
from pipeline.results import PrecisionResult
from pipeline.runtime import trt
from pipeline.workflow.host import Host
from pipeline.workflow.job import Job
from pipeline.workflow.key import Key, planned


def run(job: Job) -> None:
    job.save_result(write(job, job.output))


def write(job: Job, folder: Path) -> PrecisionResult:
    """Write model.onnx. Where this machine has the backend, what that cannot build is refused before any repair."""
    name, settings, reference = job.name, planned(job.key.settings.conversion), job.engine_reference()
    comparator = job.comparator() if settings.repair and job.key.settings.tolerances else None
    build = job.build_spec(key) if (key := _build_key(job)) else None
    guards.refuse_range(guards.load(job.input("simplify")), reference.ranges)
    interface = reference.with_output_axes()
    interface.save(folder)
    model = files.load(job.input("simplify") / files.MODEL)
    preprocess.FoldPreprocessing(interface).apply(model)
    append_nms = postprocess.AppendNms(interface, half_io=settings.io == "fp16")
    if settings.precision == "fp32":
        append_nms.apply(model)
        files.save(model, folder / files.MODEL)
        return PrecisionResult()
    if build:
        _refuse_what_cannot_be_built(model, settings, build)
    runners: dict[str, repair.Opener] = {} if settings.repair == "engine" else {"cpu": repair.on_cpu}
    if settings.repair in ("engine", "auto"):
        assert build
        runners["engine"] = functools.partial(building.trial_engine, build)
    runners = {where: functools.partial(_ending, append_nms, opener) for where, opener in runners.items()}
    converted = conversion.convert(model, settings, reference, comparator, runners)
    result = converted.result()
    append_nms.apply(converted.model)
    files.save(converted.model, folder / files.MODEL)
    holdout.save_seen(folder, converted.seen)
    for text in result.warnings:
        warn(text)
    share = "" if result.low_precision_share is None else f" ({result.low_precision_share:.1%} of the FLOPs)"
    low = f"{result.low_precision_nodes} nodes in {settings.precision}{share}"
    say(f"{name}: {low}, {len(result.fp32_nodes)} kept in fp32.")
    return result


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


def _ending(append: postprocess.AppendNms, opener: repair.Opener, model: ir.Model) -> AbstractContextManager[Run]:
    return opener(append.apply(model).model)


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
