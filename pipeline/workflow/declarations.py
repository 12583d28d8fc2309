"""Each step, once: what it runs for, the steps that it reads, and what else its result depends on.

dvc.yaml tells DVC the same order. A step reads its settings from its key alone, so a new one must be listed here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pipeline import paths, sources, tasks
from pipeline.config import locations
from pipeline.config.dims import sums
from pipeline.config.engine import EngineSettings
from pipeline.config.model import ModelSettings
from pipeline.config.precision import QUANTIZED, PrecisionSettings
from pipeline.config.tolerances import COCO
from pipeline.data.folders import JPEG_DECODER
from pipeline.workflow.host import Host
from pipeline.workflow.job_settings import JobSettings

ALL = "all"  # the name of the one job of a step that covers a project
QUANTIZERS = ("modelopt", "onnx_graphsurgeon")
_GRAPH_LIBRARIES = ("onnx", "onnx_ir", "onnxruntime")
_NO_ONNX = "no ONNX graph is needed on this path"


@dataclass(frozen=True)
class Uses:
    """What one part of a job's work depends on, besides its settings."""

    files: dict[str, str] = field(default_factory=dict)  # the user's, with their hashes
    imported: frozenset[str] = frozenset()  # libraries that count where they are installed
    libraries: frozenset[str] = frozenset()  # the libraries that we need
    code: tuple[str, ...] = ()  # our modules that are imported by name

    def __or__(self, other: Uses) -> Uses:
        files, code = self.files | other.files, (*self.code, *other.code)
        return Uses(files, self.imported | other.imported, self.libraries | other.libraries, code)


@dataclass(frozen=True)
class Goal:
    """What the steps are to make. The steps of a model do not look at the engine, which they share with others."""

    host: Host
    model: ModelSettings
    model_code: Uses
    engine: EngineSettings  # with its backend and its kind of repair chosen
    compare_code: Uses = field(default_factory=Uses)
    build_code: Uses = field(default_factory=Uses)
    recorded_repair: Uses = field(default_factory=Uses)  # the file in which a GPU has left its repair
    exports: bool = True  # whether any engine of the model needs its ONNX graph


@dataclass(frozen=True)
class Needs:
    settings: JobSettings
    uses: Uses
    runs_the_engine: bool = False  # on this machine's GPU, if it has one


@dataclass(frozen=True)
class Step:
    per: Literal["model", "engine", "project"]
    reads: tuple[str, ...]
    work: str  # the module whose `run` does it
    needs: Callable[[Goal], Needs | str] | None = None  # a text says why there is nothing to do


def _save(goal: Goal) -> Needs:
    model = goal.model
    # With data, the sizes in `dims` make no difference to what is saved or exported.
    data = model.model_copy(update={"dims": sums(model.dims)}) if model.data and not model.module else model
    return Needs(JobSettings(source=model, data=data), _running(goal))


def _reference(goal: Goal) -> Needs:
    return Needs(JobSettings(source=goal.model, data=goal.model), _running(goal))


def _export(goal: Goal) -> Needs | str:
    exporters = _libraries(*sources.named(goal.model.framework).export_libraries, "onnx", "onnx_ir")
    needs = Needs(JobSettings(source=goal.model, export=goal.model), _loading(goal) | exporters)
    return needs if goal.exports else _NO_ONNX


def _simplify(goal: Goal) -> Needs | str:
    needs = Needs(JobSettings(skip_rewrites=goal.model.skip_rewrites or None), _libraries(*_GRAPH_LIBRARIES, "onnxsim"))
    return needs if goal.exports else _NO_ONNX


def _cases(goal: Goal) -> Needs | str:
    engine = goal.engine
    if not (engine.dims or engine.preprocess or engine.postprocess.nms or engine.build.profiles):
        return "the model's reference covers this engine's dims"
    settings = _reference(goal).settings.changed(
        engine_dims=engine.dims,
        preprocess=engine.preprocess,
        nms=engine.postprocess.nms,
        profiles=engine.build.profiles,
    )
    return Needs(settings, _running(goal))


def _precision(goal: Goal) -> Needs | str:
    engine = goal.engine
    if not paths.named(engine.path).uses_onnx:
        return _NO_ONNX
    if engine.precision == "fp32":
        return Needs(JobSettings(conversion=PrecisionSettings()), _libraries("onnx_ir"))
    if engine.repair == "engine":
        return _repairing_engines(goal)
    # Most engines pass as the CPU has left them. So with `auto`, none is built for repair until `validate` fails one.
    settings = JobSettings(conversion=engine.model_copy(update={"repair": engine.repair and "cpu"}))
    if not engine.repair:
        return Needs(settings, _converting(goal))
    return Needs(_with_tolerances(settings, goal), _converting(goal) | _comparing(goal))


def _build(goal: Goal) -> Needs:
    model, engine = goal.model, goal.engine
    settings = JobSettings(build=engine, precision=engine.precision, dims=model.dims, engine_dims=engine.dims)
    settings, uses = settings.changed(skip_rewrites=model.skip_rewrites or None), _building(goal)
    if engine.build.tune:
        settings, uses = _with_tolerances(settings, goal), uses | _comparing(goal)
    if paths.named(engine.path).uses_source:
        settings, uses = settings.changed(source=model), _loading(goal) | uses
    return Needs(settings, uses)


def _validate(goal: Goal) -> Needs:
    engine, decoder = goal.engine, Uses(imported=frozenset([JPEG_DECODER] * bool(goal.model.task and goal.host.gpu)))
    if engine.repair and engine.precision != "fp32" and paths.named(engine.path).uses_onnx and goal.host.redoes(engine):
        repairing = _repairing_engines(goal)
        return Needs(repairing.settings, repairing.uses | decoder | goal.recorded_repair, runs_the_engine=True)
    uses = _comparing(goal) | (_runtime(goal) if goal.host.gpu else _libraries("onnxruntime"))
    return Needs(_with_tolerances(JobSettings(), goal), uses | decoder, runs_the_engine=True)


def _benchmark(goal: Goal) -> Needs | str:
    if not goal.host.gpu:
        return "this machine has no GPU"
    source = sources.named(goal.model.framework)
    if not (source.timed_on_gpu and goal.host.version(source.module)):
        return Needs(JobSettings(), _runtime(goal), runs_the_engine=True)
    loading = Uses(goal.model_code.files, libraries=frozenset([source.module]), code=(source.work,))
    return Needs(JobSettings(source=goal.model), _runtime(goal) | loading, runs_the_engine=True)


_HERE = "pipeline.workflow.steps"
STEPS = {
    "save": Step("model", (), f"{_HERE}.save", _save),
    "reference": Step("model", ("save",), f"{_HERE}.reference", _reference),
    "export": Step("model", ("save",), f"{_HERE}.export", _export),
    "simplify": Step("model", ("export", "reference"), f"{_HERE}.simplify", _simplify),
    "cases": Step("engine", ("save",), f"{_HERE}.reference", _cases),
    "precision": Step("engine", ("reference", "simplify", "cases"), f"{_HERE}.precision", _precision),
    "build": Step("engine", ("save", "reference", "cases", "precision"), f"{_HERE}.build", _build),
    "validate": Step(
        "engine", ("reference", "export", "simplify", "cases", "precision", "build"), f"{_HERE}.validate", _validate
    ),
    "benchmark": Step("engine", ("save", "reference", "cases", "validate"), f"{_HERE}.benchmark", _benchmark),
    # A project's planner makes the keys of these, which cover all of its engines.
    "report": Step("project", ("validate", "benchmark"), "pipeline.stages.report"),
    "gate": Step("project", ("report",), "pipeline.stages.gate"),
    "package": Step("project", ("gate",), "pipeline.stages.package"),
}
ENGINE_STEPS = [name for name, step in STEPS.items() if step.per == "engine"]


def _libraries(*names: str) -> Uses:
    return Uses(libraries=frozenset(names))


def _with_tolerances(settings: JobSettings, goal: Goal) -> JobSettings:
    return settings.changed(tolerances=goal.engine.tolerances.with_defaults(goal.engine.precision))


def _loading(goal: Goal) -> Uses:
    """Return what it takes to load the source model."""
    model = goal.model
    source, hub = sources.named(model.framework), locations.hub_model(model.source)
    from_hub = [source.hub_library] if hub and not hub.file and source.hub_library else []
    return (
        goal.model_code
        | _libraries(*source.run_libraries, *from_hub, *tasks.libraries(model))
        | Uses(imported=tasks.optional_libraries(model), code=(source.work,))
    )


def _running(goal: Goal) -> Uses:
    """Return what it takes to run the source model on its samples."""
    return _loading(goal) | _libraries("numpy", *(["PIL"] if goal.model.images else []))


def _comparing(goal: Goal) -> Uses:
    """Return what it takes to apply the engine's tolerances."""
    tolerances = goal.engine.tolerances
    functions = filter(None, map(locations.function, tolerances.functions().values()))
    ours = tuple(function.module for function in functions if function.module.startswith("pipeline."))
    return goal.compare_code | _libraries("numpy", *["pycocotools"] * (tolerances.metric == COCO)) | Uses(code=ours)


def _converting(goal: Goal) -> Uses:
    """A model that is quantized already needs no quantizer, so that may be missing."""
    return _libraries(*_GRAPH_LIBRARIES) | Uses(imported=frozenset(QUANTIZERS * (goal.engine.precision in QUANTIZED)))


def _runtime(goal: Goal) -> Uses:
    return _libraries(*paths.named(goal.engine.path).libraries(goal.engine.backend))


def _building(goal: Goal) -> Uses:
    return goal.build_code | _runtime(goal) | Uses(code=(paths.named(goal.engine.path).work,))


def _repairing_engines(goal: Goal) -> Needs:
    settings = JobSettings(conversion=goal.engine, build=goal.engine, skip_rewrites=goal.model.skip_rewrites or None)
    return Needs(_with_tolerances(settings, goal), _converting(goal) | _comparing(goal) | _building(goal))
