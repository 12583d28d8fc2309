"""The stamp in each output folder says which key and which inputs made it, and what it should hold."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeline.dependencies.memo import identity
from pipeline.files import hash_file, is_worth_linking, link_or_keep, read_json_object, visible_files, write_json
from pipeline.workflow.key import Key
from pipeline.workflow.workspace import Workspace

STAMP = "stamp.json"
RECORDED_REPAIR = "repairs/{}.json"  # in a project, for an engine's name
REPAIRED = "repaired"  # in the output of `validate`, the folder of a graph that it has converted again
SKIPPED = "skipped.json"  # all that the output of a job with nothing to do holds


def input_digests(key: Key, workspace: Workspace) -> dict[str, str | None]:
    return {f"{stage}@{name}": workspace.digest(stage, name) for stage, name in key.reads()}


def _contents(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in visible_files(folder) if file != folder / STAMP}


def hash_contents(folder: Path) -> dict[str, str]:
    return {name: hash_file(file) for name, file in _contents(folder).items()}


def write(folder: Path, key: Key, inputs: dict[str, str | None]) -> None:
    files = hash_contents(folder)
    write_json(folder / STAMP, {"key": key.digest, "inputs": inputs, "files": files, "plan": key.to_json()})


def _read(folder: Path) -> dict[str, Any]:
    return read_json_object(folder / STAMP)


def link_copies(folder: Path, inputs: Iterable[Path]) -> None:
    """Store each large file once, where an output only repeats one of its inputs, as an fp32 `precision` does."""
    earlier = {digest: other / name for other in inputs for name, digest in _read(other).get("files", {}).items()}
    for name, digest in files_of(folder).items():
        if digest in earlier and is_worth_linking(folder / name) and hash_file(earlier[digest]) == digest:
            link_or_keep(earlier[digest], folder / name)


def version(folder: Path) -> list[int] | None:
    """Return a value that changes each time that a job writes its output."""
    return identity(folder / STAMP) if (folder / STAMP).exists() else None


def made_by(folder: Path, key: Key) -> bool:
    return _read(folder).get("key") == key.digest


def maker(folder: Path) -> Key | None:
    """Return the key that made an output, where its stamp holds it."""
    return Key.from_json(_read(folder).get("plan", {}))


def files_of(folder: Path) -> dict[str, str]:
    """Return the hash of each file of an output."""
    return dict(_read(folder)["files"])


def why_stale(key: Key, workspace: Workspace) -> str | None:
    """Return why a job must run, or None if its output is current."""
    folder = workspace.output(key.stage, key.name)
    stamp = _read(folder)
    if not stamp:
        return "it has no output yet"
    if stamp.get("key") != key.digest:
        return "its plan changed"
    for job, digest in input_digests(key, workspace).items():
        if stamp.get("inputs", {}).get(job) != digest:
            return f"{job} changed"
    if stamp.get("files") != {name: workspace.memo.digest(file) for name, file in _contents(folder).items()}:
        return "its output was altered"
    return None
