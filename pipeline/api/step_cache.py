"""The outputs of the steps that `optimize` and `convert` have run, each under a hash of all that it depends on.

A call works in a folder of its own, and links files in and out. So removing an entry disturbs no other call.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from pipeline.config.fields import Bytes
from pipeline.errors import SettingsError
from pipeline.files import cache_folder, read_json_object, visible_files
from pipeline.workflow import stamps

LIMIT = "TRT_PIPELINE_CACHE_LIMIT"
_USUAL_LIMIT = "20GiB"
_NEEDED: ContextVar[list[Path] | None] = ContextVar("needed", default=None)
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{32}")


def limit() -> int:
    text = os.environ.get(LIMIT) or _USUAL_LIMIT
    try:
        return 0 if text == "0" else TypeAdapter(Bytes).validate_python(text)
    except ValidationError:
        raise SettingsError(f"{LIMIT} is {text!r}. Give a size such as 512MiB or 20GiB, or 0.") from None


@contextmanager
def graphs_kept() -> Iterator[None]:
    """Let no conversion in the block prune the graph of an earlier one."""
    token = _NEEDED.set([])
    try:
        yield
    finally:
        _NEEDED.reset(token)


class StepCache:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or cache_folder().absolute() / "steps"

    def entry(self, stage: str, address: str) -> Path:
        return self.folder / f"{stage}-{address[:32]}"

    def entries(self) -> list[Path]:
        """Return them all, from the one that was used last."""
        times = {}
        for stamp in self.folder.glob(f"*/{stamps.STAMP}"):
            with suppress(FileNotFoundError):  # another process is removing it
                times[stamp.parent] = stamp.stat().st_mtime_ns
        return sorted((entry for entry in times if _ENTRY.fullmatch(entry.name)), key=lambda entry: -times[entry])

    def look_up(self, entry: Path) -> dict[str, str] | None:
        """Return the hashes of an entry's files, if it is there, and mark it as used."""
        with suppress(OSError):
            os.utime(entry / stamps.STAMP)
        return read_json_object(entry / stamps.STAMP).get("files")

    def fetch(self, entry: Path, folder: Path) -> bool:
        """Link an entry into a new folder. One that is damaged is removed."""
        with suppress(OSError, KeyError):
            shutil.copytree(entry, folder, copy_function=_link)
            if stamps.hash_contents(folder) == stamps.files_of(folder):
                return True
        for damaged in (entry, folder):
            shutil.rmtree(damaged, ignore_errors=True)
        return False

    def store(self, folder: Path, entry: Path) -> None:
        draft = folder.with_name(f"{folder.name}.entry")
        shutil.copytree(folder, draft, copy_function=_link)
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.look_up(entry) != stamps.files_of(folder):
            shutil.rmtree(entry, ignore_errors=True)
        with suppress(OSError):  # it is there already
            draft.rename(entry)
        shutil.rmtree(draft, ignore_errors=True)

    def prune(self, most_bytes: int, kept: Collection[Path] = ()) -> None:
        """Remove the entries that were used longest ago, until the rest fit."""
        if (needed := _NEEDED.get()) is not None:
            needed += kept
            kept = needed
        sizes: dict[int, int] = {}  # by inode, as entries share files
        for entry in sorted(self.entries(), key=lambda entry: entry not in kept):
            with suppress(FileNotFoundError):
                sizes |= {stat.st_ino: stat.st_size for stat in map(Path.stat, visible_files(entry))}
            if sum(sizes.values()) > most_bytes and entry not in kept:
                shutil.rmtree(entry, ignore_errors=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, target)
