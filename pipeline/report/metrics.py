"""`reports/metrics.json`: one entry per engine. Every other report is made from it alone."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipeline.errors import PipelineError
from pipeline.files import read_json_object
from pipeline.results import Baseline, EngineMetrics, Record

FORMAT_VERSION = 1
Entries = Mapping[str, EngineMetrics]


class MetricsFile(Record):
    format_version: int
    plan: str
    stale: bool = False
    refusal: str | None = None  # why the gate refuses the release
    baseline: Baseline | None = None
    engines: dict[str, Any]  # parsed by `entries`, which an idle plan does not need

    def is_current(self, plan: str | None) -> bool:
        return self.plan == plan and not self.stale

    def entries(self) -> Entries | None:
        """Return None where they are damaged."""
        try:
            return {name: EngineMetrics.model_validate(entry) for name, entry in self.engines.items()}
        except ValidationError:
            return None


def write(
    path: Path, plan: str, engines: Entries, baseline: Baseline | None = None, refusal: str | None = None
) -> None:
    entries = {name: entry.to_json() for name, entry in engines.items()}
    optional: dict[str, Any] = {name: value for name, value in [("refusal", refusal), ("baseline", baseline)] if value}
    MetricsFile(format_version=FORMAT_VERSION, plan=plan, stale=False, engines=entries, **optional).save(path)


def read(path: Path) -> MetricsFile | None:
    """Return None if the file is missing or damaged."""
    return parse(read_json_object(path), str(path))


def parse(record: Any, where: str) -> MetricsFile | None:
    if (
        isinstance(record, dict)
        and isinstance(version := record.get("format_version"), int)
        and version > FORMAT_VERSION
    ):
        raise PipelineError(
            f"{where} has format version {version}, and this trt-pipeline reads up to {FORMAT_VERSION}. "
            "Upgrade trt-pipeline."
        )
    try:
        return MetricsFile.model_validate(record)
    except ValidationError:
        return None


def read_current(path: Path, plan: str) -> Entries:
    """Return the engines' entries, if the file belongs to this plan."""
    found = read(path)
    if not (found and found.is_current(plan) and (entries := found.entries())):
        raise PipelineError(f"{path} is missing or stale. Run `dvc repro`.")
    return entries


def of_target(engines: Entries, target: str | None) -> Entries:
    """Leave out the engines that belong to other targets."""
    return {name: entry for name, entry in engines.items() if not target or entry.target in (None, target)}
