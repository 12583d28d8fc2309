"""Work out the key of every job from the settings, the user's files and this machine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from pipeline.config import deploy, locations
from pipeline.config.engine import BuildSettings, Engine, PixelSettings, PrecisionSettings
from pipeline.config.model import DataSettings, ExportSettings, Model, SourceSettings
from pipeline.config.params import Params
from pipeline.config.precision import QUANTIZED
from pipeline.errors import BadSetting
from pipeline.files import hash_json
from pipeline.plan import imports, support, targets
from pipeline.plan.host import Host
from pipeline.plan.key import Key
from pipeline.plan.layout import ALL, ENGINE_STAGES, Layout
from pipeline.plan.memo import Memo
from pipeline.report import publish
from pipeline.runtime import trt

_GRAPH = ("onnx", "onnx_ir", "onnxruntime")
_RUNS = {"torch": ("torch",), "tensorflow": ("tensorflow", "keras"), "onnx": _GRAPH}
_EXPORTS = {"torch": ("onnxscript",), "tensorflow": ("tf2onnx",), "onnx": ()}
_NEVER_FROZEN = ("validate", "benchmark")
_NO_ONNX = "no ONNX graph is needed on this path"
Hashed = tuple[dict[str, str], set[str]]  # the hashes of the user's files, and the libraries that they import
_NOTHING: Hashed = {}, set()


def _group(settings: BaseModel, *groups: type[BaseModel]) -> dict[str, Any]:
    return settings.model_dump(mode="json", include={name for group in groups for name in group.model_fields})


class Keys:
    def __init__(self, params: Params, layout: Layout, memo: Memo, host: Host) -> None:
        self._params, self._layout, self._memo, self._host = params, layout, memo, host
        self._own_code = imports.OwnCode(memo)

    def of_model(self, name: str, needs: Hashed) -> Iterator[Key]:
        model, (files, imported) = self._params.models[name], needs
        running = self._running("save", name, name, needs)
        # With data, the ranges make no difference to what is saved or exported.
        yield replace(running, settings=running.settings | ({"dims": {}} if model.data else {}))
        yield self._running("reference", name, name, needs)
        paths = {engine.path for engine in self._params.engines.values() if engine.model == name}
        if paths and "onnx" not in paths:
            yield from (self._key(Key(stage, name, name, skip=_NO_ONNX)) for stage in ("export", "simplify"))
            return
        yield self._key(
            Key("export", name, name, settings=_group(model, SourceSettings, ExportSettings), files=files),
            (*_RUNS[model.framework], *_EXPORTS[model.framework], "onnx", "onnx_ir", *_hub_libraries(model)),
            imported,
            code=[f"pipeline.sources.{model.framework}"],
        )
        yield self._key(Key("simplify", name, name), (*_GRAPH, "onnxsim"))

    def _running(self, stage: str, name: str, model_name: str, needs: Hashed) -> Key:
        """Return the key of a stage that runs the source model on the data."""
        model, (files, imported) = self._params.models[model_name], needs
        return self._key(
            Key(stage, name, model_name, settings=_group(model, SourceSettings, DataSettings), files=files),
            ("numpy", *_RUNS[model.framework], *(["PIL"] if model.images else []), *_hub_libraries(model)),
            imported,
            code=[f"pipeline.sources.{model.framework}"],
        )

    def of_engine(
        self, name: str, model_needs: Hashed, compare_needs: Hashed, build_needs: Hashed = _NOTHING
    ) -> Iterator[Key]:
        engine, gpu = self._params.engines[name], self._host.gpu
        backend = self._backend(name, engine)
        settings = _build_settings(engine, backend)
        refusal = support.refusal(engine, backend, gpu)
        obstacle = self._host.obstacle({**settings, "repair": engine.repair})
        if engine.optional and (reason := str(refusal or obstacle or "").rstrip(".")):
            yield from self.skipped(name, reason)
            return
        if refusal:
            raise refusal
        if obstacle and engine.precision in QUANTIZED and not Key.recorded(self._layout, "build", name):
            raise BadSetting(("precision",), f"{obstacle}.")  # now, and not after a calibration
        dims = {
            "dims": _group(self._params.models[engine.model], DataSettings)["dims"],
            "engine_dims": engine.model_dump(mode="json")["dims"],
        }
        if engine.dims or engine.preprocess or engine.build.profiles:
            cases = self._running("cases", name, engine.model, model_needs)
            own = {**dims, **_group(engine, PixelSettings), "profiles": settings["build"]["profiles"]}
            yield replace(cases, settings=cases.settings | own)
        else:
            yield self._key(Key("cases", name, engine.model, skip="the model's reference covers this engine's dims"))
        yield self._precision(name, engine, settings, compare_needs, build_needs)
        build = Key("build", name, engine.model, settings=settings | dims, files=build_needs[0])
        yield self._build(build, engine, model_needs, compare_needs, build_needs[1])
        runs_with = _libraries(engine, backend) if gpu else ["onnxruntime"]
        yield self._judging(Key("validate", name, engine.model, gpu=gpu), engine, runs_with, compare_needs)
        yield self._benchmark(name, engine, backend, model_needs)

    def skipped(self, name: str, reason: str) -> list[Key]:
        return [self._key(Key(stage, name, self._params.engines[name].model, skip=reason)) for stage in ENGINE_STAGES]

    def _backend(self, name: str, engine: Engine) -> str:
        if engine.path == "tf-trt":
            return "tensorrt"  # TensorFlow's own
        if engine.backend != "auto":
            return engine.backend
        installed = self._host.torch_tensorrt_backend() if engine.path == "torch-tensorrt" else None
        chosen, recorded = installed or self._host.backend("auto"), Key.recorded(self._layout, "build", name)
        keeps = (
            self._host.frozen
            or self._host.obstacle(_build_settings(engine, chosen))
            or support.refusal(engine, chosen, None)
        )
        return str(recorded.settings.get("backend", chosen)) if recorded and keeps else chosen

    def _on_gpu(self, key: Key) -> Key:
        """Tie a key to this machine's GPU, or with none to the one that last ran the job."""
        recorded = Key.recorded(self._layout, key.stage, key.name)
        return replace(key, gpu=self._host.gpu or (recorded.gpu if recorded else None))

    def _precision(self, name: str, engine: Engine, build: dict[str, Any], compare: Hashed, plugins: Hashed) -> Key:
        if engine.path != "onnx":
            return self._key(Key("precision", name, engine.model, skip=_NO_ONNX))
        if engine.precision == "fp32":
            return self._key(Key("precision", name, engine.model, settings={"precision": "fp32"}), ["onnx_ir"])
        key = Key("precision", name, engine.model, settings=_group(engine, PrecisionSettings))
        libraries = [*_GRAPH, "modelopt", "onnx_graphsurgeon"]
        if engine.precision == "int8" or _repairs_engines(engine):  # not every release builds int8 convolutions
            libraries.append(trt.MODULES[build["backend"]])
        if _repairs_engines(engine):
            key = self._on_gpu(replace(key, settings=key.settings | build, files=plugins[0]))
        return self._judging(key, engine, libraries, compare) if engine.repair else self._key(key, libraries)

    def _build(self, key: Key, engine: Engine, model_needs: Hashed, compare: Hashed, imported: set[str]) -> Key:
        backend, model = key.settings["backend"], self._params.models[engine.model]
        libraries = _libraries(engine, backend)
        if engine.path == "tf-trt":
            return self._tf_trt(key, engine)
        if support.why_gpu(key.settings, self._versions(key, set(libraries), set())[trt.MODULES[backend]]):
            key = self._on_gpu(key)
        if engine.build.tune:
            return self._judging(key, engine, libraries, (compare[0], compare[1] | imported))
        if engine.path == "onnx":
            return self._key(key, libraries, imported)
        return self._key(
            replace(key, settings=key.settings | _group(model, SourceSettings), files=model_needs[0] | key.files),
            [*libraries, *_RUNS[model.framework], *_hub_libraries(model)],
            imported | model_needs[1],
            code=[f"pipeline.sources.{model.framework}"],
        )

    def _tf_trt(self, key: Key, engine: Engine) -> Key:
        """Its TensorFlow is in another environment. It converts differently with a GPU and without."""
        recorded = Key.recorded(self._layout, key.stage, key.name)
        version, gpu = self._host.tf_trt_version(engine.python), self._host.gpu
        if recorded and "tensorflow" in recorded.settings and (self._host.frozen or not version):
            version, gpu = recorded.settings["tensorflow"], recorded.gpu
        return self._key(replace(key, settings={**key.settings, "tensorflow": version}, gpu=gpu))

    def _judging(self, key: Key, engine: Engine, libraries: list[str], needs: Hashed) -> Key:
        """Complete the key of a stage that applies the engine's tolerances."""
        tolerances = engine.tolerances.with_defaults(engine.precision)
        compare = locations.function(tolerances.compare or "")
        return self._key(
            replace(key, settings=key.settings | tolerances.model_dump(mode="json"), files=key.files | needs[0]),
            ["numpy", *libraries],
            needs[1],
            code=[compare.module] if compare and compare.module.startswith("pipeline.") else [],
        )

    def _benchmark(self, name: str, engine: Engine, backend: str, needs: Hashed) -> Key:
        if not self._host.gpu:
            return self._key(Key("benchmark", name, engine.model, skip="this machine has no GPU"))
        key, model = Key("benchmark", name, engine.model, gpu=self._host.gpu), self._params.models[engine.model]
        if model.framework != "torch" or not self._host.libraries.version("torch"):
            return self._key(key, _libraries(engine, backend))
        settings = {**_group(model, SourceSettings), "precision": engine.precision}
        return self._key(
            replace(key, settings=settings, files=needs[0]),
            [*_libraries(engine, backend), "torch"],
            code=["pipeline.sources.torch"],
        )

    def of_project(self, earlier: Iterable[Key]) -> Iterator[Key]:
        params = self._params
        deployed = deploy.served(params.models, params.engines, None).values()
        engines = {
            name: {"model": e.model, "precision": e.precision, "deploy": name in deployed, "target": e.target}
            for name, e in params.engines.items()
        }
        plan = hash_json([[key.digest for key in earlier], engines])
        template = hash_json(publish.TEMPLATE.read_text(encoding="utf-8"))
        yield self._key(Key("report", ALL, settings={"engines": engines, "plan": plan, "template": template}))
        gate, package = (
            {**section.model_dump(), "target": targets.limit(params, section.target), "plan": plan}
            for section in (params.gate, params.package)
        )
        yield self._key(Key("gate", ALL, settings=gate))
        served = deploy.served(params.models, params.engines, package["target"])
        yield self._key(
            Key("package", ALL, settings={**package, "served": served}), code=["pipeline.report.triton_model"]
        )

    def _key(
        self, key: Key, libraries: Iterable[str] = (), imported: Iterable[str] = (), code: Iterable[str] = ()
    ) -> Key:
        """Add the versions of the libraries, and the hashes of our own code."""
        modules = [f"pipeline.stages.{key.stage}", *code]
        versions = self._versions(key, set(libraries), set(imported))
        return replace(key, code={module: self._own_code.digest(module) for module in modules}, libraries=versions)

    def _versions(self, key: Key, required: set[str], imported: set[str]) -> dict[str, str | None]:
        """Return the installed versions; or the recorded ones, when frozen or where one of those is missing here."""
        installed = {name: self._host.libraries.version(name) for name in sorted(required | imported)}
        recorded = Key.recorded(self._layout, key.stage, key.name)
        known = {name: v for name, v in (recorded.libraries if recorded else {}).items() if v and name in installed}
        frozen = self._host.frozen and key.stage not in _NEVER_FROZEN
        if recorded and (frozen or any(not installed[name] for name in known)):
            return {name: known.get(name, v) for name, v in installed.items() if name in known or name in required}
        # An import that nothing provides may be optional, or never reached.
        return {name: version for name, version in installed.items() if version or name in required}


def _build_settings(engine: Engine, backend: str) -> dict[str, Any]:
    return {**_group(engine, BuildSettings), "backend": backend, "precision": engine.precision}


def _repairs_engines(engine: Engine) -> bool:
    return engine.repair == "engine" and engine.precision != "fp32"


def _libraries(engine: Engine, backend: str) -> list[str]:
    """Return the libraries of this interpreter that build and run an engine."""
    if engine.path == "tf-trt":
        return []
    return [trt.MODULES[backend], *(["torch", "torch_tensorrt"] if engine.path == "torch-tensorrt" else [])]


def _hub_libraries(model: Model) -> list[str]:
    hub = locations.hub_model(model.source)
    return ["transformers"] if hub and not hub.file else []
