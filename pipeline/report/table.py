"""The report in a terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.report.metrics import FAILED, PASSED, SKIPPED, UNVERIFIED, Entries

_STYLES = {PASSED: "green", UNVERIFIED: "yellow", SKIPPED: "yellow", FAILED: "bold red"}
_LOG_WIDTH = 160
_NAMED_NODES = 5


def show(engines: Entries) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    timed = any(entry.get("timings") for entry in engines.values())
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Engine", "Status", "Ran on", "Error / limit", "Accuracy (source)", *["Latency, p50"] * timed):
        table.add_column(title, overflow="fold")
    for name, entry in engines.items():
        ran_on = entry.get("gpu") or ("CPU, as a graph" if entry.get("checked_on") else "")
        status = Text(entry["status"], style=_STYLES[entry["status"]])
        table.add_row(name, status, ran_on, _error(entry), _accuracy(entry), *[_latency(entry)] * timed)
    console.print(table)
    for name, entry in engines.items():
        for note in _notes(entry):
            console.print(f"{name}: {note}", soft_wrap=True)


def _error(entry: Mapping[str, Any]) -> str:
    return "" if entry["error"] is None else f"{entry['error']:.1e} / {entry['max_error']:g}"


def _accuracy(entry: Mapping[str, Any]) -> str:
    own, source = entry.get("accuracy"), entry.get("source_accuracy")
    return "" if own is None or source is None else f"{own:.2%} ({source:.2%})"


def _latency(entry: Mapping[str, Any]) -> str:
    return "\n".join(f"{timing['p50_ms']:.3f} ms, {shape}" for shape, timing in entry.get("timings", {}).items())


def _notes(entry: Mapping[str, Any]) -> list[str]:
    notes = [f"{entry['status']}: {entry['reason']}"] if entry["status"] in (FAILED, SKIPPED) else []
    if kept := [node["name"] for node in entry.get("fp32_nodes", ())]:
        more = f" and {len(kept) - _NAMED_NODES} more" if len(kept) > _NAMED_NODES else ""
        total = len(kept) + entry["low_precision_nodes"]
        notes.append(f"{len(kept)} of {total} nodes are kept in fp32: {', '.join(kept[:_NAMED_NODES])}{more}.")
    return [*notes, *entry.get("warnings", ())]
