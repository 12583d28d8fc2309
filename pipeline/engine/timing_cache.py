"""Keep TensorRT's layer timings between builds, by GPU and version, outside the project. RTX times nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock

from pipeline.console import warn
from pipeline.files import hash_json, read_checked, write_checked
from pipeline.runtime import cuda
from pipeline.runtime.kernels import cache_folder
from pipeline.runtime.trt import Backend


@contextmanager
def kept(backend: Backend, config: Any, variant: object = None) -> Iterator[None]:
    """Start a build from the stored timings, and add its own. `variant` sets apart builds that cannot share any."""
    path = cache_folder() / "timings" / f"{hash_json([str(cuda.find_gpu()), str(backend), variant])}.bin"
    for content in (read_checked(path) or b"", b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            break
    backend.take_errors()
    yield
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # another build may have added to it meanwhile
            if (latest := read_checked(path)) and (theirs := config.create_timing_cache(latest)) is not None:
                cache.combine(theirs, False)
            write_checked(path, bytes(cache.serialize()))
    except OSError as error:
        warn(f"Layer timings cannot be kept ({error}). Set TRT_PIPELINE_CACHE to a writable folder.")
