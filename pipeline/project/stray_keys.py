"""Refuse a top-level key of params.yaml that is ours, misspelt or not indented. Any other belongs to another tool."""

from __future__ import annotations

import difflib
import re
from typing import Any

from pydantic import BaseModel, ValidationError

from pipeline.config import problems
from pipeline.config.document import Document
from pipeline.config.engine import EngineOptions, EngineSettings
from pipeline.config.model import ModelSettings
from pipeline.config.release import Gate, Package, Target
from pipeline.config.tolerances import Tolerances

_SECTIONS: dict[str, type[BaseModel]] = {"defaults": EngineOptions, "gate": Gate, "package": Package}
_BY_NAME: dict[str, type[BaseModel]] = {"models": ModelSettings, "engines": EngineSettings, "targets": Target}
_ENGINE = "an engine or `defaults`"
_CHECKS: dict[str, type[BaseModel]] = {"`validate`": Tolerances, "`gate`": Gate, "`package`": Package}


def check(document: Document) -> None:
    for key, value in document.data.items():
        if key in _SECTIONS or key in _BY_NAME:
            continue
        if (advice := _meaning(str(key), value, document.data)) and not _is_used(str(key), document):
            otherwise = "If another tool reads it, list it under that stage's `params` in dvc.yaml, or nest it."
            raise document.error([key], f"this would be ignored. {advice} {otherwise}")


def _meaning(key: str, value: Any, data: dict[str, Any]) -> str | None:
    """A name alone proves nothing, as `validate` and `default` are common. Its value must be ours too."""
    if (name := _nearest(key, _SECTIONS)) and _holds(_SECTIONS[name], value):
        return f"Did you mean '{name}'?"
    entries = value.values() if isinstance(value, dict) else ()
    if (name := _nearest(key, _BY_NAME)) and any(_is_valid(_BY_NAME[name], entry) for entry in entries):
        return f"Did you mean '{name}'?"
    for owner, kind in ((_ENGINE, EngineOptions), ("a model", ModelSettings)):
        sections = problems.sections_of(kind)
        if name := _nearest(key, sections):
            values = [entry for entry in entries if isinstance(entry, dict)] if name in ("dims", "inputs") else [value]
            if any(_holds(sections[name], entry) for entry in values):
                return f"Indent it below {owner}" + ("." if name == key else f", as '{name}'.")
    for owner, checks in _CHECKS.items():
        is_emptied = data.get(owner.strip("`"), ...) is None  # what a lost indentation leaves
        if key in checks.model_fields and ("_" in key or is_emptied) and not isinstance(value, dict):
            return f"Indent it below {owner}."
    return None


def _nearest(key: str, names: dict[str, Any], cutoff: float = 0.75) -> str | None:
    return next(iter(difflib.get_close_matches(key.lower(), names, 1, cutoff)), None)


def _holds(kind: type[BaseModel], value: Any) -> bool:
    """Whether these are a section's settings: valid ones, or misspelt ones with names that only we use."""
    if not (isinstance(value, dict) and value):
        return False
    fields = {field.alias or name: field for name, field in kind.model_fields.items()}
    names = [_nearest(str(key), fields, cutoff=0.85) for key in value]
    return _is_valid(kind, value) or (all(names) and any(name == "validate" or "_" in str(name) for name in names))


def _is_valid(kind: type[BaseModel], value: Any) -> bool:
    try:
        kind.model_validate(value)
    except ValidationError:
        return False
    return True


def _is_used(key: str, document: Document) -> bool:
    """Whether an alias in this file reads it, or a template or a stage's `params` in dvc.yaml."""
    if document.has_anchor(key):
        return True
    if not (dvc_file := document.path.with_name("dvc.yaml")).is_file():
        return False
    return any(re.search(rf"(^|\$\{{\s*){re.escape(key)}([.\[}}]|$)", text) for text in _uses(Document(dvc_file).data))


def _uses(value: Any, in_params: bool = False) -> list[str]:
    if isinstance(value, dict):
        return [text for key, item in value.items() for text in _uses(item, in_params or key == "params")]
    if isinstance(value, list):
        return [text for item in value for text in _uses(item, in_params)]
    return [value] if isinstance(value, str) and (in_params or "${" in value) else []
