"""Engines by targets: a row for each model and precision, and a column for each kind of GPU."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.report.metrics import Entries
from pipeline.results import PlannedEngine

ANY = "any GPU"


def arrange(engines: Mapping[str, PlannedEngine]) -> tuple[list[str], dict[str, list[list[str]]]]:
    """Return the columns, and for each row the names of the engines in each column."""
    columns = list(dict.fromkeys(entry.target or ANY for entry in engines.values()))
    rows: dict[str, list[list[str]]] = {}
    for name, entry in engines.items():
        row = rows.setdefault(f"{entry.model} {entry.precision}", [[] for _ in columns])
        row[columns.index(entry.target or ANY)].append(name)
    return columns, rows


def has_targets(engines: Entries) -> bool:
    return any(entry.target for entry in engines.values())
