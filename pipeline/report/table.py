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
    if entry["error"] is None:
        return ""
    one_limit = not isinstance(entry.get("budget", {}).get("max_error"), dict)
    return f"{entry['error']:.1e}" + (f" / {entry['max_error']:g}" if one_limit else "")


def _accuracy(entry: Mapping[str, Any]) -> str:
    own, source = entry.get("accuracy"), entry.get("source_accuracy")
    return "" if own is None or source is None else f"{own:.2%} ({source:.2%})"


def _latency(entry: Mapping[str, Any]) -> str:
    return "\n".join(f"{timing['p50_ms']:.3f} ms, {shape}" for shape, timing in entry.get("timings", {}).items())


def _notes(entry: Mapping[str, Any]) -> list[str]:
    notes = [f"{entry['status']}: {entry['reason']}"] if entry["status"] in (FAILED, SKIPPED) else []
    for higher in ("fp32", "fp16"):
        if kept := [node["name"] for node in entry.get(f"{higher}_nodes", ())]:
            more = f" and {len(kept) - _NAMED_NODES} more" if len(kept) > _NAMED_NODES else ""
            notes.append(f"{len(kept)} nodes are kept in {higher}: {', '.join(kept[:_NAMED_NODES])}{more}.")
    if entry.get("low_precision_share") not in (None, 1) and entry["low_precision_share"] >= 0.5:
        notes.append(f"{entry['low_precision_share']:.2%} of the arithmetic is in {entry['precision']}.")
    if entry.get("agreement") is not None:
        notes.append(
            f"{entry['agreement']:.2%} of top-1 classes agree, on {entry['held_out_samples']} held-out samples."
        )
    if entry.get("recommended"):
        notes.append(f"recommended: the fastest `passed` engine of {entry['model']}.")
    return [*notes, *entry.get("warnings", ())]
