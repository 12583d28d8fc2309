"""The report in a terminal."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.errors import printable
from pipeline.report import matrix, wording
from pipeline.report.metrics import Entries
from pipeline.results import FAILED, PASSED, SKIPPED, UNVERIFIED, EngineMetrics, PlannedEngine

_STYLES: dict[str, str] = {PASSED: "green", UNVERIFIED: "yellow", SKIPPED: "yellow", FAILED: "bold red"}
_LOG_WIDTH = 160
_NAMED_NODES = 5


def plain_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def by_target(engines: Mapping[str, PlannedEngine], states: Mapping[str, str]) -> Table:
    """Return the matrix of engines by targets, with each engine's state."""
    columns, rows = matrix.arrange(engines)
    table = Table("", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for title, cells in rows.items():
        texts = ([Text.assemble(f"{n}: ", (states[n], _STYLES.get(states[n], ""))) for n in names] for names in cells)
        table.add_row(title, *map(Text("\n").join, texts))
    return table


def show(engines: Entries) -> None:
    console = plain_console()
    if matrix.has_targets(engines):
        console.print(by_target(engines, {name: entry.status for name, entry in engines.items()}))
    timed = any(entry.timings for entry in engines.values())
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Engine", "Status", "Ran on", "Error / tolerance", "Accuracy (source)", *["Latency, p50"] * timed):
        table.add_column(title, overflow="fold")
    for name, entry in engines.items():
        status, latency = Text(entry.status, style=_STYLES[entry.status]), "\n".join(wording.latencies(entry))
        cells = wording.ran_on(entry), wording.error(entry), wording.accuracy(entry), *[latency] * timed
        table.add_row(name, status, *cells)
    console.print(table)
    for name, entry in engines.items():
        for note in _notes(entry):
            console.print(printable(f"{name}: {note}"), soft_wrap=True)


def _notes(entry: EngineMetrics) -> list[str]:
    notes = wording.problems(entry)
    for higher, nodes in (("fp32", entry.fp32_nodes), ("fp16", entry.fp16_nodes)):
        if kept := [node.name for node in nodes]:
            more = f" and {len(kept) - _NAMED_NODES} more" if len(kept) > _NAMED_NODES else ""
            notes.append(f"{len(kept)} nodes are kept in {higher}: {', '.join(kept[:_NAMED_NODES])}{more}.")
    if 0.5 <= (entry.low_precision_share or 0) < 1:
        notes.append(f"{entry.low_precision_share:.2%} of the FLOPs are in {entry.precision}.")
    if entry.agreement is not None:
        notes.append(f"{entry.agreement:.2%} of top-1 classes agree, on {entry.held_out_samples} held-out samples.")
    if entry.job:
        notes.append(f"{entry.job}.")
    if entry.recommended:
        notes.append(f"recommended: the fastest `passed` engine of {entry.model}.")
    return notes
