"""Hash files, and write files and folders so that nobody sees half of one."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError

_LFS_POINTER = b"version https://git-lfs"
_CHECKSUM_BYTES = 32
_HASH_SUFFIX = ".sha256"
LINKED_BYTES = 16 << 20  # a smaller file is stored again


def cache_folder() -> Path:
    """Return the user's cache, which all projects share. `optimize` also puts engines there by default."""
    if chosen := os.environ.get("TRT_PIPELINE_CACHE"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(base, "trt-pipeline")


def absolute(path: Path) -> Path:
    """Return the whole path, with no `..`. Links are not followed."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file, read in pieces."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 22):
            digest.update(piece)
    return digest.hexdigest()


def replace_with_hash(path: Path) -> None:
    """Keep only the hash of a file that can be made again."""
    path.with_name(path.name + _HASH_SUFFIX).write_text(hash_file(path), encoding="utf-8")
    path.unlink()


def with_replaced_files(folder: Path, hashes: Mapping[str, str]) -> dict[str, str]:
    """Return the hashes of a folder's files, as they were before any `replace_with_hash`."""
    return {
        name.removesuffix(_HASH_SUFFIX): (folder / name).read_text("utf-8") if name.endswith(_HASH_SUFFIX) else digest
        for name, digest in hashes.items()
    }


def hash_json(value: Any) -> str:
    """Return the SHA-256 of a value's JSON form."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def refuse_lfs_pointer(path: Path) -> None:
    """Git leaves a few lines of text in place of a large file that it has not fetched."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise PipelineError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__pycache__"


def visible_files(folder: Path) -> list[Path]:
    """List the files below a folder, through links, in one order on every system. Hidden files are left out."""
    found = []
    for entry in sorted(folder.iterdir(), key=lambda path: path.name):
        if is_visible(entry.name):
            found += visible_files(entry) if entry.is_dir() else [entry]
    return found


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a record that can be made again. One that is missing or damaged is empty."""
    try:
        value = read_json(path)
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield the path of a draft, which takes the file's place in one step if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing_file(path) as draft:
        draft.write_bytes(content)


def copy_file(source: Path, path: Path) -> None:
    copy_files({path: source})


def copy_files(sources: Mapping[Path, Path]) -> None:
    """Copy to each path from its source. None is replaced until all are copied, and then they are in order."""
    with ExitStack() as drafts:
        for path in reversed(list(sources)):
            shutil.copyfile(sources[path], drafts.enter_context(replacing_file(path)))


def is_worth_linking(path: Path) -> bool:
    return path.stat().st_size >= LINKED_BYTES


def link_or_keep(original: Path, copy: Path) -> None:
    """Replace a copy with a hard link to the original, where the file system has those."""
    with suppress(OSError), replacing_file(copy) as draft:
        os.link(original.resolve(), draft)


def write_checked(path: Path, content: bytes) -> None:
    """Write a cache, with a checksum before it."""
    write_bytes(path, hashlib.sha256(content).digest() + content)


def read_checked(path: Path) -> bytes | None:
    """Return what `write_checked` wrote, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def write_json(path: Path, value: Any) -> None:
    """Write JSON in one step. A file that already holds it is not touched."""
    content = (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()
    if not path.is_file() or path.read_bytes() != content:
        write_bytes(path, content)


@contextmanager
def replacing(folder: Path, draft: Path) -> Iterator[Path]:
    """Yield an empty `draft` folder, which takes the place of `folder` if the block succeeds."""
    old = draft.with_name(f"{draft.name}+old")
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        folder.parent.mkdir(parents=True, exist_ok=True)
        if folder.exists():
            shutil.move(folder, old)  # in one step, so that a kill leaves no part of it in place
        draft.rename(folder)
    finally:
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)


class BackingFolder:
    """A temporary folder for an object that reads its files lazily. It goes when that object drops it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
