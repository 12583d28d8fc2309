"""`reports/summary.md`, for a pull request. Users' text goes in code spans and blocks, where nothing is markup."""

from __future__ import annotations

import re

from pipeline.report import wording
from pipeline.report.metrics import Entries


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """Return a code span that is safe in a table's cell too."""
    text = " ".join(text.split()).replace("\\|", "\\ |").replace("|", "\\|")
    pad = " " * ("`" in text)
    return f"{_fence(text, 1)}{pad}{text}{pad}{_fence(text, 1)}" if text else ""


def render(engines: Entries, stale: bool) -> str:
    blocks = [f"> **{wording.STALE}**"] * stale + [f"### {wording.verdict(engines)[1]}"]
    blocks += [
        f"Recommended for {_code(entry['model'])} on {_code(wording.ran_on(entry))}: {_code(name)}."
        for name, entry in engines.items()
        if entry.get("recommended")
    ]
    head = ["Engine", "Status", "Precision", "Ran on", "Error / limit", "Accuracy (source)", "Latency, p50"]
    rows = [
        [
            _code(name) + " (deploy)" * bool(entry.get("deploy")),
            f"**{entry['status']}**",
            entry["precision"],
            wording.ran_on(entry),
            wording.error(entry),
            wording.accuracy(entry),
            "<br>".join(map(_code, wording.latencies(entry))),
        ]
        for name, entry in engines.items()
    ]
    used = [column for column in range(len(head)) if any(row[column] for row in rows)]
    table = [head, ["---"] * len(head), *rows]
    blocks.append("\n".join(f"| {' | '.join(row[column] for column in used)} |" for row in table))
    if notes := "\n".join(f"{name}: {text}" for name, entry in engines.items() for text in wording.problems(entry)):
        blocks.append(f"{_fence(notes, 3)}text\n{notes}\n{_fence(notes, 3)}")
    return "\n\n".join([*blocks, "<!-- Written by trt-pipeline -->\n"])
