"""Write the reports beside metrics.json, and mark all that a new plan or a rerun outdates."""

from __future__ import annotations

import shutil
from pathlib import Path

from pipeline.console import warn
from pipeline.files import write_bytes
from pipeline.report import metrics, plots, summary
from pipeline.report.metrics import Entries
from pipeline.results import Baseline

TEMPLATE = Path(__file__).with_name("page.html")
_PAGE, _SUMMARY = "index.html", "summary.md"


def write(folder: Path, engines: Entries, stale: bool = False, baseline: Baseline | None = None) -> None:
    from pipeline.report import page  # Jinja is slow to import, and an idle plan does not need it

    texts = {_PAGE: page.render(TEMPLATE, engines, stale, baseline), _SUMMARY: summary.render(engines, stale, baseline)}
    for name, text in texts.items():
        if (folder / name).exists() and not _is_ours(folder / name):
            warn(f"{folder / name} is a file of your own, and is left alone. Move it to get the report.")
        else:
            write_bytes(folder / name, text.encode())
    plots.write(folder / "plots", engines, stale)


def outdate(path: Path, package: Path, plan: str | None = None) -> None:
    """Mark what is not from this plan; with no plan, everything. `path` is that of metrics.json."""
    found = metrics.read(path)
    if found and (found.is_current(plan) or found.stale):
        return
    set_aside(package)
    pages = list(filter(_is_ours, (path.with_name(name) for name in (_PAGE, _SUMMARY))))
    if pages and found and (entries := found.entries()):
        write(path.parent, entries, stale=True, baseline=found.baseline)
    else:  # DVC or a fault has taken the figures, so the pages cannot be made again
        for file in pages:
            file.unlink()
    if found:  # last, so that a run which is killed here repeats the rest
        found.model_copy(update={"stale": True}).save(path)


def _is_ours(path: Path) -> bool:
    return path.is_file() and b"<!-- Written by trt-pipeline -->" in path.read_bytes()


def stale_folder(package: Path) -> Path:
    return package.with_name(f"{package.name}.stale")


def set_aside(package: Path) -> None:
    """Rename the package, so that no server takes it. A mark inside it would make `dvc pull` refuse to replace it."""
    if package.is_dir():
        shutil.rmtree(stale_folder(package), ignore_errors=True)
        package.rename(stale_folder(package))
