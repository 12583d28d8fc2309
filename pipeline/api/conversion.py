"""Run the steps from a model to a checked engine, one after another."""

from __future__ import annotations

import functools
import os
import shutil
from dataclasses import replace
from pathlib import Path

from pipeline import __version__, paths, sources, tasks
from pipeline.api.request import Request
from pipeline.checks.comparator import Comparator
from pipeline.config import locations
from pipeline.config.engine import Engine as EngineSettings
from pipeline.console import say
from pipeline.data import holdout, ranges
from pipeline.data.feeds import Dataset
from pipeline.data.store import Reference
from pipeline.errors import BadSetting, PipelineError
from pipeline.files import hash_json, with_replaced_files
from pipeline.graph import files
from pipeline.paths.base import BuildInputs
from pipeline.paths.build_spec import BuildSpec
from pipeline.plan import provenance, rules, stamps
from pipeline.plan.host import Host
from pipeline.plan.job_settings import JobSettings
from pipeline.plan.memo import Memo
from pipeline.results import BuildResult, Provenance, Verdict
from pipeline.steps.build import build
from pipeline.steps.export import export
from pipeline.steps.precision import convert_precision
from pipeline.steps.reference import record_reference
from pipeline.steps.save import save
from pipeline.steps.simplify import simplify
from pipeline.steps.validate import History, validate, write_validated
from pipeline.user import code


def convert(request: Request, scratch: Path) -> tuple[Path, Verdict]:
    """Return the engine's folder, which is inside the empty folder `scratch`, and its verdict."""
    host = Host.without_project()
    request = replace(request, engine=_buildable(request.engine, host))
    _check_files(request)
    job = JobSettings(  # a model's settings cover its data too
        source=request.model, data=request.model, build=request.engine, tolerances=request.engine.tolerances
    )
    with code.project_context(Path.cwd(), job.user_code()):
        return _run(request, host, scratch)


def _buildable(wanted: EngineSettings, host: Host) -> EngineSettings:
    """Choose the backend, and refuse before any work what this machine cannot build."""
    engine = host.with_repair(host.with_backend(wanted))
    if refusal := host.refusal(engine):
        raise refusal
    if obstacle := host.obstacle(engine, engine.precision, engine.repairs_engines):
        raise PipelineError(f"The engine cannot be built here: {obstacle}.")
    return engine


def _named_files(request: Request) -> dict[str, str]:
    """Return the path that each setting names, where it names one."""
    model = request.model
    named = {
        "source": model.source if request.model_object is None and not locations.hub_model(model.source) else None,
        "weights": model.weights,
        "labels": model.labels,
        "data": model.data if request.samples is None else None,
    }
    return {key: text for key, text in named.items() if text and not locations.function(text)}


def _check_files(request: Request) -> None:
    named = _named_files(request)
    source = sources.named(request.model.framework)
    for key, path in named.items():
        if not all(file.exists() for file in source.companions(Path(path), key)):
            raise BadSetting((key,), f"{path} does not exist.")
    if request.model_object is not None and request.model.task:
        raise BadSetting(("task",), "this needs the model's hub address or its file, and not the model itself.")
    rules.check_files(request.model, Path(), read_data="data" in named)


def _run(request: Request, host: Host, scratch: Path) -> tuple[Path, Verdict]:
    model, engine, name = request.model, request.engine, request.engine.model
    steps = "save", "reference", "cases", "export", "simplify", "precision", "build"
    folder = {step: scratch / step for step in steps}
    for path in folder.values():
        path.mkdir()
    graphs = {step: folder[step] / files.MODEL for step in ("export", "simplify", "precision")}

    data = tasks.dataset(model, model)
    if request.samples is not None:
        data = replace(Dataset.spool(model, request.samples, scratch / "samples"), limits=data.limits, task=data.task)
    framework = sources.named(model.framework).framework()
    source = framework.load(model) if request.model_object is None else framework.adopt(request.model_object, model)
    interface = save(name, source, model, data, folder["save"])
    restore_source = functools.partial(source.restore, folder["save"], interface)

    sizes, profiles = ranges.resolve(interface, model.dims), engine.build.profiles
    source_reference = record_reference(
        name, restore_source(), data, interface, sizes, folder["reference"], None, profiles
    )
    engine_reference = source_reference  # its inputs and outputs differ from the model's only with these two
    if engine.preprocess or engine.postprocess.nms:
        own = engine.preprocess, profiles, engine.postprocess.nms
        engine_reference = record_reference(name, restore_source(), data, interface, sizes, folder["cases"], *own)
    tolerances = engine.tolerances.with_defaults(engine.precision)
    comparator = Comparator(engine_reference, tolerances, frozenset(), request.compare, request.metric)
    spec = BuildSpec.of(name, engine.precision, engine, engine_reference, host.gpu)
    spec = replace(spec, skip_rewrites=model.skip_rewrites)
    spec = _with_provenance(spec, request, host, folder["save"], source_reference)

    history, uses_onnx = History(BuildResult()), paths.named(engine.path).uses_onnx
    if uses_onnx:
        exported = export(name, restore_source(), folder["save"], model, folder["export"])
        simplified = simplify(name, graphs["export"], source_reference, folder["simplify"], model.skip_rewrites)
        history = History(history.build, graphs, exported, simplified)

    def finish(settings: EngineSettings) -> Verdict:
        made = history
        if uses_onnx:
            given = graphs["simplify"], engine_reference, settings, comparator, spec
            made = replace(made, precision=convert_precision(name, *given, folder["precision"]))
        inputs = BuildInputs(folder["save"], graphs["precision"], restore_source, lambda: comparator)
        made = replace(made, build=build(spec, inputs, folder["build"]))
        # Only now is it known which samples calibration and repair have seen.
        seen = holdout.load_seen(folder["precision"])
        held_out = Comparator(engine_reference, tolerances, seen, request.compare, request.metric)
        return validate(name, folder["build"], held_out, made, host.gpu)

    # Most engines pass as the CPU has left them, so no trial engine is built before one has failed.
    is_auto = engine.repair == "auto" and engine.repairs_engines
    verdict = finish(engine.model_copy(update={"repair": "cpu"}) if is_auto else engine)
    if is_auto and verdict.first_difference == "engine" and "shape" not in verdict.failed_checks:
        say(f"{name}: its graph is right on the CPU, so it is now repaired on the GPU.")
        for step in ("precision", "build"):
            shutil.rmtree(folder[step])
            folder[step].mkdir()
        verdict = finish(engine)
    write_validated(folder["build"], verdict, folder["build"])
    return folder["build"], verdict


def _with_provenance(spec: BuildSpec, request: Request, host: Host, saved: Path, reference: Reference) -> BuildSpec:
    """Add the provenance. Files go by their names alone, so that no path of this machine reaches the manifest."""
    named, memo = _named_files(request), Memo.in_user_cache()
    model = request.model.model_copy(update={key: Path(os.path.abspath(path)).name for key, path in named.items()})  # noqa: PTH100
    hashes = {getattr(model, key): memo.digest(Path(path)) for key, path in named.items() if Path(path).exists()}
    source, build_path = sources.named(model.framework), paths.named(spec.settings.path)
    libraries = {"numpy", *source.run_libraries, *tasks.libraries(model), *build_path.libraries(spec.settings.backend)}
    if build_path.uses_onnx:
        libraries |= {"onnx", "onnx_ir", "onnxruntime", "onnxsim", *source.export_libraries}
    traced = provenance.trace(
        origin=Provenance(
            source=model.source, revision=model.revision, weights=model.weights, data=model.data, files=hashes
        ),
        model_files=hashes,
        saved=with_replaced_files(saved, stamps.hash_contents(saved)),
        reference=reference,
        settings=[part.model_dump(mode="json", exclude_defaults=True) for part in (model, request.engine)],
        libraries={name: host.version(name) for name in sorted(libraries)},
        code=__version__,
    )
    return replace(spec, hashes={"plan": hash_json(traced.hashes), **traced.hashes}, provenance=traced.names)
