"""The part of a key that its job has learnt: what the user's code read, and the state that each thing was in.

A name is a path, a path with a final `/` for a folder's listing, or `$NAME` for an environment variable. A state is a
hash, None for something that is not there, or `exists` where the code only looked. A path followed by ` (link)` has
a hash of the link's target. One followed by ` (mtime)` or ` (ctime)` has its place among the others, from the oldest.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pipeline import sources
from pipeline.config import locations
from pipeline.console import warn
from pipeline.dependencies import tracer
from pipeline.dependencies.finder import external_files
from pipeline.files import cache_folder, hash_json, is_visible
from pipeline.user import modules
from pipeline.workflow.key import Key
from pipeline.workflow.workspace import Workspace

States = dict[str, str | None]
COPY_ROOT = "TRT_PIPELINE_COPY_ROOT"  # on a fleet's worker, the folder that stands for the driver's whole disk
_EXISTS, _UNSTABLE = "exists", "it changed while it was read"
_ASPECT = re.compile(r" \((link|mtime|ctime)\)$")


def path_of(name: str, root: Path) -> Path | None:
    """Return None for a variable."""
    return None if name.startswith("$") else Path(os.path.normpath(root / Path(_ASPECT.sub("", name)).expanduser()))


@functools.cache
def _hash_variable(name: str, value: str | None) -> str | None:
    """Keys are committed, and a value may be a secret. A slow hash makes guessing it costly."""
    if value is None:
        return None
    return hashlib.scrypt(os.fsencode(value), salt=name.encode(), n=2**14, r=8, p=1, dklen=16).hex()


def _state(name: str, by_content: bool, workspace: Workspace) -> str | None:
    if (path := path_of(name, workspace.root)) is None:
        return _hash_variable(name, os.environ.get(name[1:]))
    try:
        if name.endswith(" (link)"):
            return hash_json(os.path.relpath(path.parent / path.readlink(), path.parent))
        if name.endswith("/"):
            ours = {own for file in workspace.generated for own in (file, file.parent)} - {workspace.root}
            return hash_json(sorted(p.name for p in path.iterdir() if is_visible(p.name) and p not in ours))
        if by_content and path.is_file() and not _ASPECT.search(name):
            return workspace.memo.digest(path, as_code=True)
        return _EXISTS if path.exists() else None
    except OSError:
        return None


def now(recorded: Mapping[str, str | None], workspace: Workspace) -> States:
    """Return the present state of each. Those in a folder that this machine lacks keep the recorded one."""
    elsewhere = set(not_here(recorded, workspace.root))
    here = {n: _state(n, s not in (None, _EXISTS), workspace) for n, s in recorded.items() if n not in elsewhere}
    return {**recorded, **here, **_by_age(here, workspace.root)}


def _by_age(names: Iterable[str], root: Path) -> States:
    """Only the order counts, as the times themselves differ in every clone."""
    times: dict[str, dict[str, int]] = {"mtime": {}, "ctime": {}}
    for name in names:
        if (found := _ASPECT.search(name)) and found[1] in times and (path := path_of(name, root)) and path.exists():
            times[found[1]][name] = getattr(path.stat(), f"st_{found[1]}_ns")
    orders = [(own, sorted(own.values())) for own in times.values()]
    return {name: f"place {bisect.bisect_left(order, time) + 1}" for own, order in orders for name, time in own.items()}


def not_here(recorded: Mapping[str, str | None], root: Path) -> list[str]:
    paths = {name: path_of(name, root) for name, state in recorded.items() if state}
    return [name for name, path in paths.items() if path and not os.path.isdir(path.parent)]  # noqa: PTH112


@contextlib.contextmanager
def learning(key: Key, workspace: Workspace, found: States) -> Iterator[tracer.Trace]:
    """Fill `found` with what the block reads and the key does not cover, even if the block fails."""
    functions = filter(None, map(locations.function, key.settings.user_code()))
    packages = {function.module.partition(".")[0] for function in functions if not function.in_file}
    frameworks = {"pipeline", "keras", *(source.module for source in sources.every())}
    trace, environment = (
        tracer.Trace(workspace.root, modules.repository(workspace.root), packages - frameworks),
        dict(os.environ),
    )
    try:
        with tracer.tracing(trace):
            yield trace
    finally:
        for name in sorted(trace.variables):
            # The next job in this process must see what the plan saw, and not what this code has set.
            os.environ.pop(name, None)
            os.environ.update({name: environment[name]} if name in environment else {})
            found[f"${name}"] = _hash_variable(f"${name}", environment.get(name))
        found.update(sorted(_of_paths(trace, key, workspace).items()))


def _of_paths(trace: tracer.Trace, key: Key, workspace: Workspace) -> States:
    planned = [Path(os.path.normpath(workspace.root / path)) for path in key.files]
    ours = [*workspace.generated, cache_folder().absolute(), trace.top / ".dvc"]
    used = [
        (Path(os.path.normpath(workspace.root / name)), name, use, then) for (name, use), then in trace.paths.items()
    ]
    listed = {path for path, _, use, _ in used if use == "list"}
    states: States = {}
    for path, given, use, modified in used:
        if any(map(path.is_relative_to, ours)) or _was_written(path, modified, trace):
            continue
        if use in ("link", "mtime", "ctime"):
            if not workspace.root.is_relative_to(path.resolve()) and (use != "link" or _may_be_moved(path, planned)):
                name = f"{_name(path, given, trace)} ({use})"
                states[name] = _state(name, False, workspace)
            continue
        if _is_covered(path, planned):
            continue
        by_content = use == "read" or (use == "stat" and path.suffix in modules.WEIGHT_SUFFIXES)
        if use != "list" and not by_content and (path.is_dir() or (path.parent in listed and is_visible(path.name))):
            continue
        name = _name(path, given, trace) + "/" * (use == "list")
        if modified and by_content and path.stat().st_mtime_ns != modified and str(path) not in trace.updated:
            states[name] = _UNSTABLE
        elif by_content or name not in states:
            states[name] = _state(name, by_content, workspace)
        for companion in external_files(path, workspace.memo) if by_content else ():
            name = _name(companion, given, trace)
            states[name] = _state(name, True, workspace)
    return states | _by_age(states, workspace.root)


def _may_be_moved(link: Path, planned: Iterable[Path]) -> bool:
    """The plan hashes its own files through their links."""
    return link.is_symlink() and not _is_covered(link, planned)


def _is_covered(path: Path, planned: Iterable[Path]) -> bool:
    """The hash of a folder leaves out hidden files."""
    return any(path.is_relative_to(own) and all(map(is_visible, path.relative_to(own).parts)) for own in planned)


def _was_written(path: Path, modified: int | None, trace: tracer.Trace) -> bool:
    """Whether the job itself made a file. A library may have done so unseen, and have removed it again."""
    in_new_folder = any(str(folder) in trace.written and not folder.exists() for folder in path.parents)
    return (
        in_new_folder
        or (modified is not None and not path.exists())
        or (str(path) in trace.written and not path.is_dir())
    )


def _name(path: Path, given: str, trace: tracer.Trace) -> str:
    """Name a path so that a clone in another folder, or of another user, finds its own."""
    if path.is_relative_to(os.environ.get(COPY_ROOT) or trace.top) or not Path(given).is_absolute():
        name = Path(os.path.relpath(path, trace.root)).as_posix()
        return f"./{name}" if name[0] in "$~" else name
    return ("~" / path.relative_to(Path.home()) if path.is_relative_to(Path.home()) else path).as_posix()


def warn_of_the_rest(trace: tracer.Trace, key: Key) -> None:
    source = key.settings.source
    for repository, branch in () if source and source.revision else sorted(trace.hub_branches):
        warn(
            f"'{repository}' is loaded from the hub at '{branch}', which can move without a rebuild. "
            "Pass the commit as `revision`."
        )
    if trace.unseen:
        warn(
            f"{key}: the code {' and '.join(sorted(trace.unseen))}. What it gets that way cannot be hashed, so a "
            "change to it reruns nothing. List any such files in `deps`."
        )
