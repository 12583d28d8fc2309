"""`reports/metrics.json`: one entry per engine. Every other report is made from it alone."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.files import read_json_object, write_json

FORMAT_VERSION = 1
PASSED, UNVERIFIED, SKIPPED, FAILED = "passed", "unverified", "skipped", "failed"
Entries = Mapping[str, Mapping[str, Any]]


def write(path: Path, plan: str, engines: Entries) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "plan": plan, "stale": False, "engines": engines})


def read(path: Path) -> dict[str, Any]:
    """Return the file's content; nothing if it is missing or damaged."""
    record = read_json_object(path)
    if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
        raise PipelineError(
            f"{path} has format version {version}, and this trt-pipeline reads up to {FORMAT_VERSION}. "
            "Upgrade trt-pipeline."
        )
    return record


def is_current(record: Mapping[str, Any], plan: str | None) -> bool:
    return plan is not None and record.get("plan") == plan and not record.get("stale")


def read_current(path: Path, plan: str) -> Entries:
    """Return the engines' entries, if the file belongs to this plan."""
    if not is_current(record := read(path), plan):
        raise PipelineError(f"{path} is missing or stale. Run `dvc repro`.")
    engines: Entries = record["engines"]
    return engines


def mark_if_stale(path: Path, plan: str | None) -> None:
    """Say so in a file from another plan. If the run then stops early, nobody takes the old figures for new."""
    record = read(path)
    if record.get("format_version") == FORMAT_VERSION and not is_current(record, plan):
        write_json(path, {**record, "stale": True})


def of_target(engines: Entries, target: str | None) -> Entries:
    """Leave out the engines that belong to other targets."""
    return {name: entry for name, entry in engines.items() if not target or entry.get("target") in (None, target)}
