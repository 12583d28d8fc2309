"""Which engine of a model is shipped for each target, and under which name."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.config.engine import EngineSettings
from pipeline.config.model import ModelSettings
from pipeline.errors import BadSetting, SettingsError, suggest


def chosen(name: str, model: ModelSettings, engines: Mapping[str, EngineSettings]) -> dict[str | None, str | None]:
    """Return a model's engine by target. None is for no target, and for several engines with no choice made."""
    own = {key: engine.target for key, engine in engines.items() if engine.model == name}
    found: dict[str | None, str | None] = {}
    for key in [model.deploy] if isinstance(model.deploy, str) else model.deploy or ():
        if key not in own:
            raise BadSetting(("deploy",), f"'{key}' is no engine of this model. {suggest(key, own)}")
        if (twin := found.setdefault(own[key], key)) != key:
            raise BadSetting(("deploy",), f"'{twin}' and '{key}' are for the same target. Keep one.")
    if found:
        return found
    for key, target in own.items():
        found[target] = None if target in found else key
    return found


def served(
    models: Mapping[str, ModelSettings], engines: Mapping[str, EngineSettings], only: str | None
) -> dict[str, str | None]:
    """Name each model as Triton will. Limited to one target, it keeps its own name, and that target's engine wins."""
    names: dict[str, str | None] = {}
    for name, model in models.items():
        by_target = chosen(name, model, engines)
        if only:
            fitting = [by_target[target] for target in (only, None) if target in by_target]
            by_target = {None: fitting[0]} if fitting else {}
        for target, engine in by_target.items():
            if (label := (f"{name}-{target}" if target else name).replace("/", "-")) in names:
                raise SettingsError(f"Two models would be packaged as '{label}'. Rename one, or the target.")
            names[label] = engine
    return names
