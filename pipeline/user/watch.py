"""Notice when the user's code reads something that the plan has not hashed, and so could go stale."""

import functools
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.console import warn
from pipeline.errors import BadSetting
from pipeline.user import modules
from pipeline.user.code import module_file

_HUB_BRANCH = re.compile(r"models--([^/]+)/refs/([^/]+)$")
_NOT_THE_USERS = ("__pycache__", ".egg-info", ".dist-info")
_watching: list[dict[str, bool]] = []
_listing: list[set[str]] = []


@functools.cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watching and isinstance(arguments[0], str | os.PathLike):
            written = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            _watching[-1].setdefault(os.path.abspath(arguments[0]), not written)  # noqa: PTH100
        elif event in ("os.listdir", "os.scandir") and _listing and _user_asks():
            folder = "." if arguments[0] is None else arguments[0]
            if not isinstance(folder, int):
                _listing[-1].add(os.path.abspath(os.fsdecode(folder)))  # noqa: PTH100

    sys.addaudithook(hook)


def _user_asks() -> bool:
    """Whether the audited call comes from the user's code, directly or through a library, and not from an import."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in (*modules.IMPORTERS, "pipeline"):
            return False
        file = Path(frame.f_code.co_filename)
        if file.is_absolute() and not modules.is_installed(file):
            return True
    return False


@contextmanager
def watching(
    root: Path, planned: Iterable[str], ours: Iterable[Path], pinned: bool, setting: tuple[str, ...]
) -> Iterator[None]:
    """Fail if the block reads a file of the user's that is not planned, ours, or written by the block itself.

    A listing of such a folder gets only a warning, as its result may not matter.
    Python reports what it opens itself. A library that opens a file from C or Rust is not seen.
    """
    _install_hook()
    loaded = set(sys.modules)
    callers = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}  # read for stack traces
    opened: dict[str, bool] = {}
    listed: set[str] = set()
    _watching.append(opened)
    _listing.append(listed)
    try:
        yield
    finally:
        _watching.pop()
        _listing.pop()
    for path in () if pinned else opened:
        if found := _HUB_BRANCH.search(Path(path).as_posix()):
            warn(
                f"'{found[1].replace('--', '/')}' is loaded from the hub at '{found[2]}', which can move without "
                "a rebuild. Pass the commit as `revision`."
            )
    imported = (module_file(sys.modules[name]) for name in set(sys.modules) - loaded)
    used = {*(Path(path) for path, read in opened.items() if read and path not in callers), *filter(None, imported)}
    known = [*((root / path).resolve() for path in planned), *ours]
    top = modules.repository(root)
    unplanned = [path for path in used if _is_unplanned(path, top, known) and path.is_file()]
    if unplanned:
        paths = sorted({_to_list(path, root, many=len(unplanned) > 5) for path in unplanned})
        raise BadSetting(
            setting,
            "the code reads files that are not in the plan, so a change to them would leave the result stale. "
            f"Add them:\n    deps: [{', '.join(paths)}]",
        )
    folders = {path for path in map(Path, listed) if _is_unplanned(path, top, known) and path.is_dir()}
    folders -= {root, *root.parents}  # these hold our own outputs, and so cannot be `deps`
    if outermost := sorted(_to_list(path, root, many=False) for path in folders if folders.isdisjoint(path.parents)):
        warn(
            "The code lists folders that are not in the plan, so a new or removed entry would not rerun it. "
            f"If that matters, add them to `{'.'.join(setting)}`:\n    deps: [{', '.join(outermost)}]"
        )


def _to_list(path: Path, root: Path, many: bool) -> str:
    """Name the whole folder where a library may have read weights from it unseen, as from_pretrained does."""
    folder = path.parent
    has_weights = path.name == "config.json" and any(
        file.suffix in modules.WEIGHT_SUFFIXES for file in folder.iterdir()
    )
    whole = (many or has_weights) and not root.is_relative_to(folder)
    return Path(os.path.relpath(folder if whole else path, root)).as_posix()


def _is_unplanned(path: Path, top: Path, known: list[Path]) -> bool:
    inside = path.is_relative_to(top)
    parts = path.relative_to(top).parts if inside else path.parts
    if any(part[0] == "." or part.endswith(_NOT_THE_USERS) for part in parts):
        return False
    # Outside the repository, libraries read all manner of things, so only weights and arrays count.
    if not inside and (
        path.suffix not in (*modules.WEIGHT_SUFFIXES, ".npy", ".npz") or {"hub", "snapshots"} & set(parts)
    ):
        return False
    real = path.resolve()
    covered = any(path.is_relative_to(entry) or real.is_relative_to(entry) for entry in known)
    return not covered and not modules.is_installed(real)
