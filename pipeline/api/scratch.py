"""A conversion's temporary files. They hold the user's samples, so those of a killed run go with the next one."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pipeline.errors import PipelineError
from pipeline.files import cache_folder

_LOCK = "trt-pipeline.lock"  # it marks a folder as ours, and is held while that is in use


@contextmanager
def folder() -> Iterator[Path]:
    """Yield an empty folder in the cache. Meanwhile, all that `tempfile` makes in this process goes beside it."""
    parent = cache_folder().absolute() / "tmp"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with FileLock(parent.with_suffix(".lock")):
            _remove_abandoned(parent)
            own = Path(tempfile.mkdtemp(prefix="", dir=parent))
            (lock := FileLock(own / _LOCK)).acquire()
    except OSError as error:
        raise PipelineError(
            f"The cache cannot be written ({error}). Set TRT_PIPELINE_CACHE to a writable folder."
        ) from None
    before, tempfile.tempdir = tempfile.tempdir, str(own)
    try:
        yield Path(tempfile.mkdtemp())
    finally:
        tempfile.tempdir = before
        with FileLock(parent.with_suffix(".lock")):
            lock.release()
            for entry in own.iterdir():
                if not entry.name.startswith("pymp-"):  # multiprocessing uses this until the process ends
                    shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()
            with suppress(OSError):
                own.rmdir()


def _remove_abandoned(parent: Path) -> None:
    for lock in parent.glob(f"*/{_LOCK}"):
        with suppress(OSError):  # it is in use, or another user's
            with FileLock(lock, blocking=False):
                pass
            shutil.rmtree(lock.parent)
