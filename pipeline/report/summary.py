"""`reports/summary.md`, for a pull request. Users' text goes in code spans and blocks, where nothing is markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from pipeline.errors import printable
from pipeline.report import comparison, matrix, wording
from pipeline.report.metrics import Entries
from pipeline.results import Baseline


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """Return a code span that is safe in a table's cell too."""
    text = " ".join(text.split()).replace("\\|", "\\ |").replace("|", "\\|")
    pad = " " * ("`" in text)
    return f"{_fence(text, 1)}{pad}{text}{pad}{_fence(text, 1)}" if text else ""


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _by_target(engines: Entries) -> str:
    columns, rows = matrix.arrange(engines)
    cells = (
        [_code(title), *("<br>".join(f"{_code(n)} **{engines[n].status}**" for n in names) for names in row)]
        for title, row in rows.items()
    )
    return _table([["Model", *map(_code, columns)], *cells])


def _block(lines: Iterable[str]) -> list[str]:
    text = "\n".join(lines)
    return [f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"] if text else []


def changes_since(engines: Entries, baseline: Baseline) -> str:
    changes = comparison.compare(engines, baseline)
    rows = [[_code(change.title), *change.row()[:-1], _code(change.row()[-1])] for change in changes]
    notes = _block(f"{change.name}: {note}" for change in changes for note in change.notes())
    return printable(
        "\n\n".join([f"#### Since {_code(baseline.revision)}", _used_columns(comparison.HEAD, rows), *notes])
    )


def _used_columns(head: Sequence[str], rows: list[list[str]]) -> str:
    used = [column for column in range(len(head)) if any(row[column] for row in rows)]
    return _table([[row[column] for column in used] for row in (head, *rows)])


def of_refusal(refusal: str | None) -> list[str]:
    return [f"### {wording.REFUSED}", *_block([printable(refusal)])] if refusal else []


def render(engines: Entries, stale: bool, baseline: Baseline | None = None, refusal: str | None = None) -> str:
    blocks = [*of_refusal(refusal), *[f"> **{wording.STALE}**"] * stale]
    blocks.append(f"{'####' if refusal else '###'} {wording.verdict(engines)[1]}")
    blocks += [
        f"Recommended for {_code(entry.model)} on {_code(wording.ran_on(entry))}: {_code(name)}."
        for name, entry in engines.items()
        if entry.recommended and not refusal
    ]
    if matrix.has_targets(engines):
        blocks.append(_by_target(engines))
    head = ["Engine", "Status", "Precision", "Ran on", "Error / tolerance", "Accuracy (source)", "Latency, p50"]
    rows = [
        [
            _code(name) + " (deploy)" * (entry.deploy and not refusal),
            f"**{entry.status}**",
            entry.precision,
            wording.ran_on(entry),
            wording.error(entry),
            wording.accuracy(entry),
            "<br>".join(map(_code, wording.latencies(entry))),
        ]
        for name, entry in engines.items()
    ]
    blocks.append(_used_columns(head, rows))
    blocks += _block(f"{name}: {text}" for name, entry in engines.items() for text in wording.problems(entry))
    if baseline:
        blocks.append(changes_since(engines, baseline))
    return printable("\n\n".join([*blocks, "<!-- Written by trt-pipeline -->\n"]))
