"""Write the reports beside metrics.json, and mark them when they are outdated."""

from __future__ import annotations

from pathlib import Path

from pipeline.files import write_bytes, write_json
from pipeline.report import metrics, summary
from pipeline.report.metrics import Entries
from pipeline.results import FAILED, Baseline

TEMPLATE = Path(__file__).with_name("page.html")
_PAGE, _SUMMARY = "index.html", "summary.md"


def write(
    folder: Path, engines: Entries, stale: bool = False, baseline: Baseline | None = None, refusal: str | None = None
) -> None:
    """`refusal` says why the gate refuses the release, if it does."""
    from pipeline.report import page  # Jinja is slow to import, and an idle plan does not need it

    write_bytes(folder / _PAGE, page.render(TEMPLATE, engines, stale, baseline, refusal).encode())
    write_bytes(folder / _SUMMARY, summary.render(engines, stale, baseline, refusal).encode())
    _write_plots(folder / "plots", engines, stale)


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


def _write_plots(folder: Path, engines: Entries, stale: bool) -> None:
    """Write the data of `dvc plots show` and `dvc plots diff`. dvc.yaml says how it is drawn."""
    errors, latencies = [], []
    for name, entry in engines.items():
        label = name + " (failed)" * (entry.status == FAILED) + " (stale)" * stale
        errors.append({"engine": label + " (CPU)" * (entry.checked_on == "cpu"), "error": entry.error})
        times = {shape: timing.p50_ms for shape, timing in entry.timings.items()}
        latencies += [{"engine": f"{label}, {shape}", "p50_ms": times.get(shape)} for shape in times or ["not timed"]]
    write_json(folder / "error.json", errors)
    write_json(folder / "latency.json", latencies)
