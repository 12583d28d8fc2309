"""Write the graph that TensorRT is given, in the engine's precision."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from pathlib import Path

import onnx_ir as ir

from pipeline.checks.comparator import Comparator, Run
from pipeline.config.engine import PrecisionSettings
from pipeline.console import say, warn
from pipeline.data import holdout
from pipeline.data.store import Reference
from pipeline.engine import parser
from pipeline.graph import catalogue, files
from pipeline.paths.build_spec import BuildSpec
from pipeline.paths.onnx import trial
from pipeline.precision import conversion, postprocess, preprocess, quantize, repair
from pipeline.results import PrecisionResult
from pipeline.runtime import trt


def convert_precision(
    name: str,
    simplified: Path,
    reference: Reference,
    settings: PrecisionSettings,
    comparator: Comparator | None,
    build: BuildSpec | None,
    folder: Path,
) -> PrecisionResult:
    """Write model.onnx. Repair needs `comparator`.

    `build` is given where this machine has the engine's backend. What that cannot build is then refused before any
    calibration or repair, and `repair: engine` can build its trials.
    """
    interface = reference.with_output_axes()
    interface.save(folder)
    model = files.load(simplified)
    preprocess.FoldPreprocessing(interface).apply(model)
    append_nms = postprocess.AppendNms(interface, half_io=settings.io == "fp16")
    if settings.precision == "fp32":
        append_nms.apply(model)
        files.save(model, folder / files.MODEL)
        return PrecisionResult()
    if build:
        _refuse_what_cannot_be_built(model, settings, build)
    runners: dict[str, repair.Opener] = {} if settings.repair == "engine" else {"cpu": repair.on_cpu}
    if settings.repairs_engines:
        assert build
        runners["engine"] = functools.partial(trial.engine_of, build)
    runners = {where: functools.partial(_ending, append_nms, opener) for where, opener in runners.items()}
    converted = conversion.convert(model, settings, reference, comparator if settings.repair else None, runners)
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


def _ending(append: postprocess.AppendNms, opener: repair.Opener, model: ir.Model) -> AbstractContextManager[Run]:
    return opener(append.apply(model).model)


def _refuse_what_cannot_be_built(model: ir.Model, settings: PrecisionSettings, build: BuildSpec) -> None:
    backend = trt.load(build.settings.backend)
    if not build.settings.plugins:
        model = model.clone()
        for name in ("fixed-nms", "roi-align"):  # these take operators away
            if name in backend.spec.parser(backend.version).rewrites:
                catalogue.PASSES[name]().apply(model)
        parser.refuse_operators(backend, list(model.graph.all_nodes()), or_plugins=True)
    if settings.precision == "int8" and (reason := backend.spec.why_no_int8_convolutions(backend.version)):
        quantize.refuse_int8_convolutions(model, settings.keep_fp32, reason)
