"""Tell the files that the pipeline has made in a project from the user's. It replaces or deletes only its own.

An output is ours if its stamp lists it. A key or a report is known by its content, even in the middle of a merge.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.files import read_json_object
from pipeline.project.layout import Layout, whole
from pipeline.workflow.declarations import STEPS
from pipeline.workflow.stamps import RECORDED_REPAIR, STAMP

_PAGE = (b"<!-- Written by trt-pipeline -->",)
_IN_REPORTS = {
    "metrics.json": (b'"format_version"', b'"plan"', b'"engines"'),
    "index.html": _PAGE,
    "summary.md": _PAGE,
    "plots/error.json": (b'"engine"', b'"error"'),
    "plots/latency.json": (b'"engine"', b'"p50_ms"'),
}
_LITTER = ("__pycache__", ".DS_Store", "Thumbs.db")
_NAMED_FILES = 8


def is_ours(file: Path, content: bytes, layout: Layout) -> bool:
    """Whether a file with this content is one of our keys, reports or recorded repairs."""
    if file.is_relative_to(layout.reports):
        marks = _IN_REPORTS.get(file.relative_to(layout.reports).as_posix())
        return marks is not None and all(mark in content for mark in marks)
    if file.is_relative_to((layout.root / RECORDED_REPAIR).parent):
        return b'"repaired_on"' in content and b'"lifted"' in content
    if file.suffix != ".json" or not file.is_relative_to(layout.keys):
        return False
    stage = file.relative_to(layout.keys).parts[0]
    of_a_job = f'"stage": "{stage}"'.encode() in content and b'"libraries"' in content
    of_parts = b'"parts"' in content and f'"{file.stem}/'.encode() in content
    return stage in STEPS and (of_a_job or of_parts)


def is_our_file(file: Path, layout: Layout) -> bool:
    return file.is_file() and is_ours(file, file.read_bytes(), layout)


def keys(layout: Layout, stage: str) -> list[Path]:
    """Return a stage's key files. The user's own may lie beside them."""
    return sorted(file for file in (layout.keys / stage).rglob("*.json") if is_our_file(file, layout))


def unstamped(folder: Path, listed: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files of an output that no stamp lists."""
    if not folder.is_dir():
        yield from [folder] if folder.exists() and folder not in listed else []
        return
    if {"key", "files"} <= (stamp := read_json_object(folder / STAMP)).keys():
        listed = frozenset(folder / name for name in (STAMP, *stamp["files"]))
    for entry in sorted(folder.iterdir()):
        if entry not in listed and entry.name not in _LITTER:
            yield from unstamped(entry, listed)


def in_the_way(jobs: Iterable[tuple[str, str]], layout: Layout) -> Iterator[Path]:
    """Yield the user's files that running these jobs, each a stage and a name, would delete or overwrite."""
    for stage, name in dict.fromkeys((kind, own) for kind, job in jobs for own in (whole(job), job)):
        files = [layout.key(stage, name)]
        if stage == "report":
            files += [layout.reports / report for report in _IN_REPORTS]
        elif name == whole(name):
            yield from unstamped(layout.output(stage, name))
        if stage == "package":
            yield from unstamped(layout.stale_package)
        for file in files:
            if file.is_dir() or (file.exists() and (text := file.read_bytes()) and not is_ours(file, text, layout)):
                yield file


def refuse(files: Iterable[Path], advice: str = "Move them, or delete them if you do not need them.") -> None:
    if names := [os.path.relpath(file) for file in files]:
        more = f"\n  and {len(names) - _NAMED_FILES} more" * (len(names) > _NAMED_FILES)
        listed = "".join(f"\n  {name}" for name in names[:_NAMED_FILES])
        raise PipelineError(
            f"The pipeline would delete or overwrite files that it cannot show to be its own:{listed}{more}\n{advice}"
        )
