"""Work out the key of every job from the settings, the user's files and this machine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pipeline import backends, paths, registry, sources, tasks
from pipeline.config import deploy, locations
from pipeline.config.dims import sums
from pipeline.config.engine import BuildSettings, Engine, PrecisionSettings
from pipeline.config.model import Model
from pipeline.config.precision import QUANTIZED
from pipeline.config.tolerances import COCO
from pipeline.console import warn
from pipeline.files import hash_json
from pipeline.plan import outdating, revisions, support, targets, traced
from pipeline.plan.host import Host
from pipeline.plan.job_settings import JobSettings
from pipeline.plan.key import Key
from pipeline.plan.layout import ALL, ENGINE_STAGES, Layout
from pipeline.plan.params import Params
from pipeline.results import Baseline, PlannedEngine

_GRAPH_LIBRARIES = ("onnx", "onnx_ir", "onnxruntime")
_NEVER_FROZEN = ("validate", "benchmark")
_NO_ONNX = "no ONNX graph is needed on this path"


@dataclass(frozen=True)
class Uses:
    """What one part of a job's work depends on, besides its settings."""

    files: dict[str, str] = field(default_factory=dict)  # the user's, with their hashes
    imported: frozenset[str] = frozenset()  # the libraries that those import, which need not be installed
    libraries: frozenset[str] = frozenset()  # the libraries that we need
    code: tuple[str, ...] = ()  # our modules that are imported by name

    def __or__(self, other: Uses) -> Uses:
        files, code = self.files | other.files, (*self.code, *other.code)
        return Uses(files, self.imported | other.imported, self.libraries | other.libraries, code)


def _libraries(*names: str) -> Uses:
    return Uses(libraries=frozenset(names))


class Keys:
    def __init__(self, params: Params, layout: Layout, host: Host) -> None:
        self._params, self._layout, self._host = params, layout, host

    def of_model(self, name: str, user_code: Uses) -> Iterator[Key]:
        model = self._params.models[name]
        running = _running(model, user_code)
        # With data, the sizes in `dims` make no difference to what is saved or exported.
        data = model.model_copy(update={"dims": sums(model.dims)}) if model.data else model
        yield self._key("save", name, name, JobSettings(source=model, data=data), running)
        yield self._key("reference", name, name, JobSettings(source=model, data=model), running)

        used = [paths.named(engine.path) for engine in self._params.engines.values() if engine.model == name]
        if used and not any(path.uses_onnx for path in used):
            yield from (self._skip(stage, name, name, _NO_ONNX) for stage in ("export", "simplify"))
            return
        exporters = _libraries(*sources.named(model.framework).export_libraries, "onnx", "onnx_ir")
        yield self._key(
            "export", name, name, JobSettings(source=model, export=model), _loading(model, user_code) | exporters
        )
        yield self._key(
            "simplify",
            name,
            name,
            JobSettings(skip_rewrites=model.skip_rewrites or None),
            _libraries(*_GRAPH_LIBRARIES, "onnxsim"),
        )

    def of_engine(self, name: str, model_code: Uses, compare_code: Uses, build_code: Uses) -> Iterator[Key]:
        """The arguments hold the user's code behind the model, behind `validate`, and behind the build."""
        engine, gpu = self._host.with_repair(self._with_backend(name)), self._host.gpu
        refusal = self._host.refusal(engine)
        obstacle = self._host.obstacle(engine, engine.precision, engine.repairs_engines)
        if engine.optional and (reason := str(refusal or obstacle or "").rstrip(".")):
            yield from self.skipped(name, reason)
            return
        if refusal:
            raise refusal
        if obstacle and engine.precision in QUANTIZED and not Key.recorded(self._layout, "build", name):
            warn(f"{name} can be calibrated here, but not built: {obstacle}. `dvc repro precision` stops before that.")

        comparing = _comparing(engine, compare_code)
        runtime = _libraries(*paths.named(engine.path).libraries(engine.backend))
        yield self._cases(name, engine, model_code)
        yield self._precision(name, engine, comparing, build_code | runtime)
        yield self._build(name, engine, model_code, comparing, build_code | runtime)
        settings = JobSettings(tolerances=engine.tolerances.with_defaults(engine.precision))
        uses = comparing | (runtime if gpu else _libraries("onnxruntime"))
        yield replace(self._key("validate", name, engine.model, settings, uses), gpu=gpu)
        yield self._benchmark(name, engine, model_code, runtime)

    def skipped(self, name: str, reason: str) -> list[Key]:
        return [self._skip(stage, name, self._params.engines[name].model, reason) for stage in ENGINE_STAGES]

    def _with_backend(self, name: str) -> Engine:
        """Resolve `backend: auto`. The recorded choice stays when frozen, or where this machine could not build."""
        wanted, recorded = self._params.engines[name], Key.recorded(self._layout, "build", name)
        engine = self._host.with_backend(wanted)
        if wanted.backend != registry.AUTO or not recorded or not recorded.settings.build:
            return engine
        unable = self._host.obstacle(engine, engine.precision) or support.refusal(engine, engine.backend, None)
        if self._keeps_build(recorded) or unable:
            return self._host.with_backend(wanted.model_copy(update={"backend": recorded.settings.build.backend}))
        return engine

    def _keeps_build(self, recorded: Key) -> bool:
        """A frozen machine keeps a recorded build, unless it has a GPU on which that engine could never run."""
        build, gpu = recorded.settings.build, self._host.gpu
        if not (self._host.frozen and build and gpu):
            return self._host.frozen
        backend = backends.named(build.backend)
        if backend.module not in recorded.libraries:  # another interpreter has it
            return True
        was_built = bool(recorded.libraries[backend.module])  # a workstation may have this GPU, and not the backend
        return was_built and self._host.can_run(backend.name) and (backend.portable or recorded.gpu == gpu)

    def _cases(self, name: str, engine: Engine, model_code: Uses) -> Key:
        if not (engine.dims or engine.preprocess or engine.postprocess.nms or engine.build.profiles):
            return self._skip("cases", name, engine.model, "the model's reference covers this engine's dims")
        model = self._params.models[engine.model]
        settings = JobSettings(
            source=model,
            data=model,
            engine_dims=engine.dims,
            preprocess=engine.preprocess,
            nms=engine.postprocess.nms,
            profiles=engine.build.profiles,
        )
        return self._key("cases", name, engine.model, settings, _running(model, model_code))

    def _precision(self, name: str, engine: Engine, comparing: Uses, building: Uses) -> Key:
        if not paths.named(engine.path).uses_onnx:
            return self._skip("precision", name, engine.model, _NO_ONNX)
        if engine.precision == "fp32":
            settings = JobSettings(conversion=PrecisionSettings())
            return self._key("precision", name, engine.model, settings, _libraries("onnx_ir"))
        quantizers = ("modelopt", "onnx_graphsurgeon") if engine.precision in QUANTIZED else ()
        # A model that is quantized already needs no quantizer, so these may be missing.
        uses = _libraries(*_GRAPH_LIBRARIES) | Uses(imported=frozenset(quantizers))
        settings = JobSettings(conversion=engine)
        if engine.repair:
            settings = settings.changed(tolerances=engine.tolerances.with_defaults(engine.precision))
            uses |= comparing
        if engine.repairs_engines:
            skipped = self._params.models[engine.model].skip_rewrites or None
            settings = settings.changed(build=engine, skip_rewrites=skipped)
            return self._on_gpu(self._key("precision", name, engine.model, settings, uses | building))
        return self._key("precision", name, engine.model, settings, uses)

    def _build(self, name: str, engine: Engine, model_code: Uses, comparing: Uses, uses: Uses) -> Key:
        path, model = paths.named(engine.path), self._params.models[engine.model]
        settings = JobSettings(build=engine, precision=engine.precision, dims=model.dims, engine_dims=engine.dims)
        settings = settings.changed(skip_rewrites=model.skip_rewrites or None)
        uses |= Uses(code=(f"{type(path).__module__}.building",))
        if engine.build.tune:
            settings = settings.changed(tolerances=engine.tolerances.with_defaults(engine.precision))
            uses |= comparing
        if path.uses_source:
            settings, uses = settings.changed(source=model), _loading(model, model_code) | uses
        key = self._key("build", name, engine.model, settings, uses)
        if (module := backends.named(engine.backend).module) not in key.libraries:
            return self._built_elsewhere(key, engine)
        return self._on_gpu(key) if path.why_gpu(engine, engine.precision, key.libraries[module]) else key

    def _built_elsewhere(self, key: Key, settings: BuildSettings) -> Key:
        """Complete the key of a build in another interpreter, which converts differently with a GPU and without."""
        version, gpu = paths.named(settings.path).external_version(settings, self._host), self._host.gpu
        recorded = Key.recorded(self._layout, key.stage, key.name)
        if recorded and recorded.settings.tensorflow and (self._host.frozen or not version):
            version, gpu = recorded.settings.tensorflow, recorded.gpu
        return replace(key.with_settings(tensorflow=version), gpu=gpu)

    def _on_gpu(self, key: Key) -> Key:
        """Tie a key to this machine's GPU, or with none to the one that last ran the job."""
        recorded = Key.recorded(self._layout, key.stage, key.name)
        return replace(key, gpu=self._host.gpu or (recorded.gpu if recorded else None))

    def _benchmark(self, name: str, engine: Engine, model_code: Uses, uses: Uses) -> Key:
        if not self._host.gpu:
            return self._skip("benchmark", name, engine.model, "this machine has no GPU")
        model, settings = self._params.models[engine.model], JobSettings()
        source = sources.named(model.framework)
        if source.timed_on_gpu and self._host.version(source.module):
            settings = JobSettings(source=model)
            uses |= Uses(model_code.files, libraries=frozenset([source.module]), code=(_source_module(model),))
        return replace(self._key("benchmark", name, engine.model, settings, uses), gpu=self._host.gpu)

    def of_project(self, earlier: Sequence[Key], baseline: Baseline | None) -> Iterator[Key]:
        params = self._params
        deployed = deploy.served(params.models, params.engines, None).values()
        engines = {
            name: PlannedEngine(model=e.model, precision=e.precision, deploy=name in deployed, target=e.target)
            for name, e in params.engines.items()
        }
        gate = params.gate.model_copy(update={"target": targets.limit(params, params.gate.target)})
        package = params.package.model_copy(update={"target": targets.limit(params, params.package.target)})
        served = deploy.served(params.models, params.engines, package.target)
        of_gate, of_package = (rules.model_dump(mode="json", exclude_defaults=True) for rules in (gate, package))
        planned = {name: e.to_json() for name, e in engines.items()}
        plan = hash_json([[key.planned_digest for key in earlier], planned, baseline and baseline.to_json(), of_gate])
        settings = JobSettings(engines=engines, plan=plan, baseline=baseline, gate=gate)
        yield self._key("report", ALL, None, settings, Uses())
        yield self._key("gate", ALL, None, JobSettings(gate=gate, plan=plan), Uses())

        shipped = [key.planned_digest for key in earlier if outdating.is_deployed(key, engines)]
        digest = hash_json([shipped, served, of_gate, of_package])
        settings = JobSettings(package=package, plan=plan, deployed=digest, served=served)
        yield self._key("package", ALL, None, settings, Uses(code=("pipeline.report.triton_model",)))

    def _skip(self, stage: str, name: str, model: str, reason: str) -> Key:
        return Key(stage, name, model, skip=reason)

    def _key(self, stage: str, name: str, model: str | None, settings: JobSettings, uses: Uses) -> Key:
        code = {module: revisions.of(module) for module in (f"pipeline.stages.{stage}", *uses.code)}
        key = Key(stage, name, model, None, settings, uses.files, code, self._versions(stage, name, uses))
        # The last job of a target's engine stands for those before it, and so has their reads.
        recorded = Key.recorded(self._layout, stage, name) if settings.user_code() or stage == "benchmark" else None
        return replace(key, traced=self.traced_now(recorded)) if recorded and recorded.traced else key

    def traced_now(self, recorded: Key) -> traced.States:
        if self._host.frozen and recorded.stage != "validate":
            return recorded.traced
        return traced.now(recorded.traced, self._layout, self._host.memo)

    def _versions(self, stage: str, name: str, uses: Uses) -> dict[str, str | None]:
        """Return the installed versions; or the recorded ones, when frozen or where one of those is missing here."""
        installed = {library: self._host.version(library) for library in sorted(uses.libraries | uses.imported)}
        recorded = Key.recorded(self._layout, stage, name)
        known = {lib: v for lib, v in (recorded.libraries if recorded else {}).items() if v and lib in installed}
        frozen = self._host.frozen and stage not in _NEVER_FROZEN
        if frozen and recorded and stage == "build" and not self._keeps_build(recorded):
            known = {library: version for library, version in known.items() if not installed[library]}
        if recorded and (frozen or any(not installed[library] for library in known)):
            return {lib: known.get(lib, v) for lib, v in installed.items() if lib in known or lib in uses.libraries}
        # An import that nothing provides may be optional, or never reached.
        return {library: version for library, version in installed.items() if version or library in uses.libraries}


def _source_module(model: Model) -> str:
    return f"{type(sources.named(model.framework)).__module__}.source"


def _loading(model: Model, user_code: Uses) -> Uses:
    """Return what it takes to load the source model."""
    source, hub = sources.named(model.framework), locations.hub_model(model.source)
    from_hub = [source.hub_library] if hub and not hub.file and source.hub_library else []
    return (
        user_code
        | _libraries(*source.run_libraries, *from_hub, *tasks.libraries(model))
        | Uses(imported=tasks.optional_libraries(model), code=(_source_module(model),))
    )


def _running(model: Model, user_code: Uses) -> Uses:
    """Return what it takes to run the source model on its samples."""
    return _loading(model, user_code) | _libraries("numpy", *(["PIL"] if model.images else []))


def _comparing(engine: Engine, user_code: Uses) -> Uses:
    """Return what it takes to apply an engine's tolerances."""
    functions = filter(None, map(locations.function, engine.tolerances.functions().values()))
    ours = tuple(function.module for function in functions if function.module.startswith("pipeline."))
    scorers = ["pycocotools"] * (engine.tolerances.metric == COCO)
    return user_code | _libraries("numpy", *scorers) | Uses(code=ours)
