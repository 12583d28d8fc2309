"""Notice when the user's code reads something that the plan has not hashed, and so could go stale."""

import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.console import warn
from pipeline.errors import BadSetting
from pipeline.user import modules
from pipeline.user.code import module_file

_HUB_BRANCH = re.compile(r"models--([^/]+)/refs/([^/]+)$")
_watching: list[dict[str, bool]] = []


@functools.cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watching and isinstance(arguments[0], str | os.PathLike):
            written = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            _watching[-1].setdefault(os.path.abspath(arguments[0]), not written)  # noqa: PTH100

    sys.addaudithook(hook)


@contextmanager
def watching(root: Path, planned: Iterable[str], ours: Iterable[Path], pinned: bool) -> Iterator[None]:
    """Fail if the block reads a file of the repository that is not planned, ours, or written by the block itself.

    Python reports what it opens itself. A library that opens a file from C or Rust is not seen.
    """
    _install_hook()
    loaded = set(sys.modules)
    opened: dict[str, bool] = {}
    _watching.append(opened)
    try:
        yield
    finally:
        _watching.pop()
    for path in () if pinned else opened:
        if found := _HUB_BRANCH.search(Path(path).as_posix()):
            warn(
                f"'{found[1].replace('--', '/')}' is loaded from the hub at '{found[2]}', which can move without "
                "a rebuild. Pass the commit as `revision`."
            )
    imported = (module_file(sys.modules[name]) for name in set(sys.modules) - loaded)
    used = {*(Path(path) for path, read in opened.items() if read), *filter(None, imported)}
    known = [*((root / path).resolve() for path in planned), *ours]
    top = modules.repository(root)
    unplanned = sorted(Path(os.path.relpath(path, root)).as_posix() for path in used if _is_unplanned(path, top, known))
    if unplanned:
        paths = unplanned if len(unplanned) <= 5 else sorted({os.path.dirname(p) or p for p in unplanned})  # noqa: PTH120
        raise BadSetting(
            ("deps",),
            f"the model's code reads files that are not in the plan, so a change to them would leave the engine "
            f"stale. Add them, or their folder:\n    deps: [{', '.join(paths)}]",
        )


def _is_unplanned(path: Path, top: Path, known: list[Path]) -> bool:
    if not path.is_relative_to(top) or any(
        part[0] == "." or part == "__pycache__" for part in path.relative_to(top).parts
    ):
        return False
    if any(part.endswith((".egg-info", ".dist-info")) for part in path.parts):
        return False
    real = path.resolve()
    covered = any(path.is_relative_to(entry) or real.is_relative_to(entry) for entry in known)
    return not covered and path.is_file() and not modules.is_installed(real)
