"""Notice what the user's code looks for in a fleet worker's partial copy of a project.

Code that counts a folder's entries, or reads a file only where it exists, would silently make another model there.
So the worker records the listings and the misses, and the machine that has the whole project checks them.
"""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.files import is_visible, write_json
from pipeline.user import modules

COPY = "TRT_PIPELINE_COPY"  # the folder of the copy, set by a worker
RECORD = ".probes.json"
Probes = Mapping[str, list[str] | None]  # a folder's entries, or None for a path that is not there
_PASSED_THROUGH = {*sys.stdlib_module_names, "pipeline"}


def _entries(folder: str) -> list[str] | None:
    try:
        return sorted(filter(is_visible, os.listdir(folder)))  # noqa: PTH208
    except OSError:
        return None


def _is_the_users(path: str, copy: str) -> bool:
    """Whether the user's code asks. Outside the copy, what a library looks for on its behalf does not count."""
    inside = path.startswith(copy + os.sep)
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in modules.IMPORTERS:
            return False
        if frame.f_code.co_filename.startswith(copy + os.sep):
            return True
        if not inside and package not in _PASSED_THROUGH:
            return False
    return False


@contextmanager
def recording(root: Path) -> Iterator[None]:
    """On a worker, leave the block's probes in the copy. Paths in it are relative to the project, and others whole."""
    if not (copy := os.environ.get(COPY)):
        yield
        return
    found: dict[str, bool] = {}  # whether it was listed
    stat, active = os.stat, True

    def note(path: Any, listed: bool) -> None:
        if isinstance(path, str | os.PathLike):
            whole = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
            if (listed or not os.access(whole, os.F_OK)) and _is_the_users(whole, copy):
                found.setdefault(whole, listed)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if active and event in ("os.listdir", "os.scandir"):
            note(arguments[0] or ".", listed=True)
        elif active and event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            note(arguments[0], listed=False)

    @functools.wraps(stat)
    def noted_stat(path: Any, **options: Any) -> os.stat_result:
        note(path, listed=False)
        return stat(path, **options)

    sys.addaudithook(hook)
    os.stat = noted_stat  # `exists` and its kin raise no audit event
    try:
        yield
    finally:
        os.stat, active = stat, False
        record = {}
        for path, listed in found.items():
            record[os.path.relpath(path, root)] = entries = _entries(path) if listed else None
            if not Path(path).is_relative_to(copy):  # it may have been written whole, and not have climbed out
                record[path] = entries
        write_json(Path(copy, RECORD), record)


def left_behind(probes: Probes, root: Path) -> list[str]:
    """Return the paths at which this machine has more than the worker found."""
    paths = []
    for name, seen in probes.items():
        path = Path(os.path.normpath(root / name))
        visible = all(part == ".." or is_visible(part) for part in Path(name).parts)
        counts = visible and os.access(path, os.F_OK) and not modules.is_installed(path)
        if counts and (seen is None or set(_entries(str(path)) or ()) - set(seen)):
            paths.append(path)
    outermost = {path for path in paths if not any(other in path.parents for other in paths)}
    return sorted(Path(os.path.relpath(path, root)).as_posix() for path in outermost)
