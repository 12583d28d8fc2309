"""A model of several engines becomes one model for each part, and each of its engines one for each part.

They are named like `whisper/encoder`. So their outputs lie in the one folder that DVC knows, and are versioned as one.
"""

from __future__ import annotations

from typing import Any

from pipeline import registry
from pipeline.config.task_kinds import PARTS


def of_model(entry: Any) -> dict[str | None, Any]:
    """Return each part's settings, or those of the whole model under None."""
    if not isinstance(entry, dict):
        return {None: entry}
    parts, spelling = entry.get("parts") or {}, str(entry.get("task")).lower()
    task = next((name for name, others in registry.TASKS.items() if spelling in (name, *others)), "")
    if not (isinstance(parts, dict) and all(isinstance(own, dict | None) for own in parts.values())):
        return {None: entry}  # which is refused, with its line
    implied = {part: {"part": part} for part in PARTS.get(task, ()) if "part" not in entry}
    shared, found = {key: value for key, value in entry.items() if key != "parts"}, {}
    for part in implied | parts:
        found[part] = {**shared, **implied.get(part, {}), **(parts.get(part) or {})}
        if deployed := entry.get("deploy"):
            found[part]["deploy"] = [named(e, part) for e in (deployed if isinstance(deployed, list) else [deployed])]
    return found or {None: entry}


def named(name: str, part: str | None) -> str:
    return name if part is None else f"{name}/{part}"
