"""Work out the key of every job from the settings, the user's files and this machine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from pipeline.config import locations
from pipeline.config.engine import BuildSettings, Engine, PixelSettings, PrecisionSettings
from pipeline.config.model import DataSettings, ExportSettings, Model, SourceSettings
from pipeline.config.params import Params
from pipeline.files import hash_json
from pipeline.plan import imports
from pipeline.plan.host import Host
from pipeline.plan.key import Key
from pipeline.plan.layout import ALL, Layout
from pipeline.plan.memo import Memo
from pipeline.runtime import trt

_GRAPH = ("onnx", "onnx_ir", "onnxruntime")
_RUNS = {"torch": ("torch",), "tensorflow": ("tensorflow", "keras"), "onnx": _GRAPH}
_EXPORTS = {"torch": ("onnxscript",), "tensorflow": ("tf2onnx",), "onnx": ()}
_NEVER_FROZEN = ("validate", "benchmark")
Hashed = tuple[dict[str, str], set[str]]  # the hashes of the user's files, and the libraries that they import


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

    def of_engine(self, name: str, model_needs: Hashed, compare_needs: Hashed) -> Iterator[Key]:
        engine = self._params.engines[name]
        backend = self._backend(name, engine)
        obstacle = self._host.cannot_build(backend, engine.build.tune)
        if obstacle and engine.optional:
            for stage in ("cases", "precision", "build", "validate", "benchmark"):
                yield self._key(Key(stage, name, engine.model, skip=obstacle))
            return
        dims = {
            "dims": _group(self._params.models[engine.model], DataSettings)["dims"],
            "engine_dims": engine.model_dump(mode="json")["dims"],
        }
        if engine.dims or engine.preprocess:
            cases = self._running("cases", name, engine.model, model_needs)
            yield replace(cases, settings=cases.settings | dims | _group(engine, PixelSettings))
        else:
            yield self._key(Key("cases", name, engine.model, skip="the model's reference covers this engine's dims"))
        converts = engine.precision != "fp32"
        yield self._key(
            Key("precision", name, engine.model, settings=_group(engine, PrecisionSettings)),
            (*_GRAPH, "modelopt", "onnx_graphsurgeon") if converts else ("onnx_ir",),
        )
        yield self._build(name, engine, backend, dims, compare_needs, keep_gpu=bool(obstacle))
        gpu = self._host.gpu
        runs_with = trt.MODULES[backend] if gpu else "onnxruntime"
        yield self._judging(Key("validate", name, engine.model, gpu=gpu), engine, [runs_with], compare_needs)
        yield self._benchmark(name, engine, backend, model_needs)

    def _backend(self, name: str, engine: Engine) -> str:
        chosen = self._host.backend(engine.backend)
        recorded = Key.recorded(self._layout, "build", name)
        keeps = engine.backend == "auto" and (self._host.frozen or self._host.cannot_build(chosen))
        return str(recorded.settings.get("backend", chosen)) if recorded and keeps else chosen

    def _build(
        self, name: str, engine: Engine, backend: str, dims: dict[str, Any], needs: Hashed, keep_gpu: bool
    ) -> Key:
        settings = {**_group(engine, BuildSettings), "backend": backend, "precision": engine.precision, **dims}
        key = Key("build", name, engine.model, settings=settings)
        if backend == "tensorrt" or engine.build.tune:  # otherwise the GPU makes no difference to the engine
            recorded = Key.recorded(self._layout, "build", name)
            key = replace(key, gpu=self._host.gpu or (recorded.gpu if recorded and keep_gpu else None))
        libraries = [trt.MODULES[backend]]
        return self._judging(key, engine, libraries, needs) if engine.build.tune else self._key(key, libraries)

    def _judging(self, key: Key, engine: Engine, libraries: list[str], needs: Hashed) -> Key:
        """Complete the key of a stage that applies the engine's tolerances."""
        tolerances = engine.tolerances.with_defaults(engine.precision)
        compare = locations.function(tolerances.compare or "")
        return self._key(
            replace(key, settings=key.settings | tolerances.model_dump(mode="json"), files=needs[0]),
            ["numpy", *libraries],
            needs[1],
            code=[compare.module] if compare and compare.module.startswith("pipeline.") else [],
        )

    def _benchmark(self, name: str, engine: Engine, backend: str, needs: Hashed) -> Key:
        if not self._host.gpu:
            return self._key(Key("benchmark", name, engine.model, skip="this machine has no GPU"))
        key, model = Key("benchmark", name, engine.model, gpu=self._host.gpu), self._params.models[engine.model]
        if model.framework != "torch" or not self._host.libraries.version("torch"):
            return self._key(key, [trt.MODULES[backend]])
        settings = {**_group(model, SourceSettings), "precision": engine.precision}
        return self._key(
            replace(key, settings=settings, files=needs[0]),
            [trt.MODULES[backend], "torch"],
            code=["pipeline.sources.torch"],
        )

    def of_project(self, earlier: Iterable[Key]) -> Iterator[Key]:
        params = self._params
        engines = {
            name: {
                "model": engine.model,
                "precision": engine.precision,
                "deploy": params.models[engine.model].deploy == name,
            }
            for name, engine in params.engines.items()
        }
        plan = hash_json([[key.digest for key in earlier], engines])
        yield self._key(Key("report", ALL, settings={"engines": engines, "plan": plan}))
        yield self._key(Key("gate", ALL, settings={**params.gate.model_dump(), "plan": plan}))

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


def _hub_libraries(model: Model) -> list[str]:
    hub = locations.hub_model(model.source)
    return ["transformers"] if hub and not hub.file else []
