"""Write the reports beside metrics.json, and mark them when they are outdated."""

from __future__ import annotations

from pathlib import Path

from pipeline.files import write_bytes
from pipeline.report import metrics, plots, summary
from pipeline.report.metrics import Entries
from pipeline.results import Baseline

TEMPLATE = Path(__file__).with_name("page.html")
_PAGE, _SUMMARY = "index.html", "summary.md"


def write(
    folder: Path, engines: Entries, stale: bool = False, baseline: Baseline | None = None, refusal: str | None = None
) -> None:
    """`refusal` says why the gate refuses the release, if it does."""
    from pipeline.report import page  # Jinja is slow to import, and an idle plan does not need it

    write_bytes(folder / _PAGE, page.render(TEMPLATE, engines, stale, baseline, refusal).encode())
    write_bytes(folder / _SUMMARY, summary.render(engines, stale, baseline, refusal).encode())
    plots.write(folder / "plots", engines, stale)


def outdate(path: Path, plan: str | None = None) -> None:
    """Mark what is not from this plan; with no plan, everything. `path` is that of metrics.json."""
    found = metrics.read(path)
    if found and (found.is_current(plan) or found.stale):
        return
    pages = [file for name in (_PAGE, _SUMMARY) if (file := path.with_name(name)).exists()]
    if pages and found and (entries := found.entries()):
        write(path.parent, entries, True, found.baseline, found.refusal)
    else:  # DVC or a fault has taken the figures, so the pages cannot be made again
        for file in pages:
            file.unlink()
    if found:  # last, so that a run which is killed here repeats the rest
        found.model_copy(update={"stale": True}).save(path)
