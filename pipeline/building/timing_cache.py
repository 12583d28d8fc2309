"""Keep TensorRT's layer timings between builds, by GPU and version, outside the project. RTX times nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.console import warn
from pipeline.files import cache_folder, hash_json, read_checked, write_bytes, write_checked
from pipeline.runtime import cuda
from pipeline.runtime.trt import Backend

_named_file: ContextVar[Path | None] = ContextVar("timing cache", default=None)


@contextmanager
def kept_in(file: Path | None) -> Iterator[None]:
    """Make the builds in this block use a file in TensorRT's own format, as trtexec does."""
    token = _named_file.set(file and file.absolute())
    try:
        yield
    finally:
        _named_file.reset(token)


def _read_plain(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


@contextmanager
def kept(backend: Backend, config: Any, variant: object = None) -> Iterator[None]:
    """Start a build from the stored timings, and add its own. `variant` sets apart builds that cannot share any."""
    path = cache_folder() / "timings" / f"{hash_json([str(cuda.find_gpu()), str(backend), variant])}.bin"
    lock, read, write = path.with_suffix(".lock"), read_checked, write_checked
    if named := _named_file.get():
        path, read, write = named, _read_plain, write_bytes
    for content in (read(path) or b"", b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            break
    backend.take_errors()
    yield
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):  # another build may have added to it meanwhile
            if (latest := read(path)) and (theirs := config.create_timing_cache(latest)) is not None:
                cache.combine(theirs, False)
            write(path, bytes(cache.serialize()))
    except OSError as error:
        warn(f"Layer timings cannot be kept ({error}). Set TRT_PIPELINE_CACHE to a writable folder.")
