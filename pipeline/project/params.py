"""Load `params.yaml`, and give each fault its line."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from pipeline.config import deploy, problems
from pipeline.config.document import Document
from pipeline.config.engine import EngineOptions, EngineSettings
from pipeline.config.fields import name_problem
from pipeline.config.model import ModelSettings
from pipeline.config.release import Gate, Package, Target
from pipeline.errors import BadSetting, SettingsError, suggest
from pipeline.project import parts, stray_keys
from pipeline.project.layout import whole
from pipeline.workflow import rules

S = TypeVar("S", bound=BaseModel)


@dataclass(frozen=True)
class Params:
    document: Document
    models: dict[str, ModelSettings]
    engines: dict[str, EngineSettings]
    gate: Gate
    package: Package = field(default_factory=Package)
    targets: dict[str, Target] = field(default_factory=dict)

    @property
    def root(self) -> Path:
        """The folder that all paths are relative to."""
        return self.document.path.absolute().parent.resolve()

    def locate(self, error: BadSetting, model: str, engine: str | None = None) -> SettingsError:
        """Point at the line that set a key: in the engine, else the defaults, else the model."""
        of_engine = [*_places("engines", engine), ["defaults"]] if engine else []
        owners = [*of_engine, *_places("models", model)]
        fallback = owners[-1] if error.key[0] in ModelSettings.model_fields or not engine else of_engine[-2]
        owner = next((o for o in owners if self.document.find([*o, *error.key])[1]), fallback)
        return self.document.error([*owner, *error.key], error.problem)


def load(path: Path) -> Params:
    document = Document(path)
    if not isinstance(document.data, dict):
        raise SettingsError(f"{path}:1: expected `models:` and `engines:`. `trt-pipeline init DIR` writes an example.")
    entries = {name: parts.of_model(entry) for name, entry in _entries(document, "models")}
    models: dict[str, ModelSettings] = {}
    for name, own in entries.items():
        for part, entry in own.items():
            if part is not None and (problem := name_problem(str(part))):
                raise document.error(["models", name, "parts", part], problem)
            own_name = parts.named(name, part)
            models[own_name] = _parse(ModelSettings, _without_gaps(entry), document, *_places("models", own_name))
    defaults = _without_gaps(document.data.get("defaults") or {})
    _parse(EngineOptions, defaults, document, ["defaults"])
    engines: dict[str, EngineSettings] = {}
    for name, entry in _entries(document, "engines"):
        engine = _parse(EngineSettings, _merged(defaults, entry), document, ["engines", name])
        for part in entries.get(engine.model, [None]):
            of_part = engine.model_copy(update={"model": parts.named(engine.model, part)})
            engines[parts.named(name, part)] = of_part
    stray_keys.check(document)
    gate, package = _parse(Gate, document.data.get("gate") or {}, document, ["gate"]), _package(document, engines)
    params = Params(document, models, engines, gate, package, _targets(document, engines, gate, package))
    for name in engines:
        _check_engine(params, name)
    for name in models:
        try:
            rules.check_model(models[name])
            deploy.chosen(name, models[name], engines)
        except BadSetting as error:
            raise params.locate(error, name) from None
    return params


def _places(section: str, name: str) -> list[list[str]]:
    """Return where a model's or an engine's settings are, a part's own first."""
    entry, _, part = name.partition("/")
    return [[section, entry, "parts", part], [section, entry]] if part else [[section, entry]]


def _parse(kind: type[S], value: Any, document: Document, *keys: list[str]) -> S:
    """The value is merged from the places in `keys`."""
    try:
        return problems.parse(kind, value)
    except BadSetting as error:
        key = next((key for key in keys if document.find([*key, *error.key])[1]), keys[-1])
        raise document.error([*key, *error.key], error.problem) from None


def _package(document: Document, engines: dict[str, EngineSettings]) -> Package:
    """A `package` with no key that could be ours belongs to the user's own stages."""
    entry = document.data.get("package")
    known = ["allow_unverified", *["target"] * any(engine.target for engine in engines.values())]
    keys = map(str, entry) if isinstance(entry, dict) else ()
    ours = any(difflib.get_close_matches(key, known, cutoff=0.8) for key in keys)
    return _parse(Package, entry, document, ["package"]) if ours else Package()


def _targets(document: Document, engines: dict[str, EngineSettings], gate: Gate, package: Package) -> dict[str, Target]:
    """So does a `targets` that no setting of ours names."""
    uses: dict[tuple[str, ...], str | None] = {("gate",): gate.target, ("package",): package.target}
    uses |= {("engines", name): engine.target for name, engine in engines.items()}
    if all(target is None for target in uses.values()):
        return {}
    entries = _entries(document, "targets") if "targets" in document.data else ()
    targets = {name: _parse(Target, entry, document, ["targets", name]) for name, entry in entries}
    for owner, name in uses.items():
        if name is not None and name not in targets:
            hint = suggest(name, targets) if targets else "Add it, as in `targets: {l4: {gpu: NVIDIA L4}}`."
            place = owner if document.find([*owner, "target"])[1] else ("defaults",)
            raise document.error([*place, "target"], f"'{name}' is not under `targets`. {hint}")
    return targets


def _entries(document: Document, section: str) -> Iterator[tuple[str, Any]]:
    entries = document.data.get(section)
    if entries is None and section not in document.data:
        for close in difflib.get_close_matches(section, map(str, document.data), n=1):
            raise document.error([close], f"there is no `{section}`. Did you mean '{section}'?")
    if not isinstance(entries, dict) or not entries:
        raise document.error([section], f"expected at least one {section[:-1]}: a name, with its settings below it.")
    seen: dict[str, str] = {}
    for name, entry in entries.items():
        if problem := name_problem(name):
            raise document.error([section, name], problem)
        if (twin := seen.setdefault(name.lower(), name)) != name:
            raise document.error([section, name], f"this and '{twin}' are one folder on Windows and macOS. Rename one.")
        yield name, _without_gaps(entry)


def _without_gaps(entry: Any) -> Any:
    """Drop sections left empty, as when the lines below `build:` are commented out."""
    optional = (
        "build",
        "validate",
        "dims",
        "inputs",
        "outputs",
        "args",
        "deps",
        "keep_fp32",
        "calibration",
        "search",
        "plugins",
    )
    return {k: v for k, v in entry.items() if v is not None or k not in optional} if isinstance(entry, dict) else entry


def _merged(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    return {**base, **{key: _merged(base.get(key), value) for key, value in own.items()}}


def _check_engine(params: Params, name: str) -> None:
    engine = params.engines[name]
    if engine.model not in params.models:
        problem = f"there is no model '{engine.model}'. {suggest(engine.model, params.models)}"
        raise params.document.error(["engines", name, "model"], problem)
    try:
        rules.check_engine(engine, params.models[engine.model])
        rules.check_path_is_stated(engine, set(params.document.data["engines"][whole(name)]))
    except BadSetting as error:
        raise params.locate(error, engine.model, name) from None
