"""`reports/metrics.json`: one entry per engine."""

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


def read_current(path: Path, plan: str) -> Entries:
    """Return the engines' entries, if the file belongs to this plan."""
    record = read_json_object(path)
    if record.get("plan") != plan or record.get("stale"):
        raise PipelineError(f"{path} is missing or stale. Run `dvc repro`.")
    engines: Entries = record["engines"]
    return engines


def mark_if_stale(path: Path, plan: str) -> None:
    """Say so in a file from another plan. If the run then stops early, nobody takes the old figures for new."""
    record = read_json_object(path)
    if record.get("format_version") == FORMAT_VERSION and record.get("plan") != plan:
        write_json(path, {**record, "stale": True})
