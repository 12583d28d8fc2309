"""Keep the kernels that TensorRT-RTX compiles on load, so that the next start is quick."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

from pipeline.files import cache_folder, hash_json, read_checked, write_checked

MOST_BYTES = 1 << 30


def prune(folder: Path, most_bytes: int = MOST_BYTES) -> None:
    """Remove the files that were used longest ago, until the rest fit. The latest always stays."""
    with contextlib.suppress(FileNotFoundError):  # another process is pruning too
        files = sorted(((file.stat(), file) for file in folder.glob("*.bin")), key=lambda pair: -pair[0].st_mtime)
        total = 0
        for number, (stat, file) in enumerate(files):
            total += stat.st_size
            if number and total > most_bytes:
                file.unlink()


class KernelCache:
    """One file per key, with RTX's runtime cache. A damaged file is ignored, and later replaced."""

    def __init__(self, cache: Any, key: list[str]) -> None:
        self._cache = cache
        self._path = cache_folder() / "kernels" / f"{hash_json(key)}.bin"
        self.saved_size = 0
        if (content := read_checked(self._path)) and cache.deserialize(content):
            self.saved_size = len(content)
            with contextlib.suppress(OSError):  # the folder may be read-only
                os.utime(self._path)

    def save(self) -> None:
        """Write the cache, if it has gained kernels."""
        content = bytes(self._cache.serialize())
        if len(content) > self.saved_size:
            self.saved_size = len(content)
            try:
                write_checked(self._path, content)
                prune(self._path.parent)
            except OSError as error:
                warnings.warn(
                    f"Compiled kernels cannot be kept ({error}), so every start compiles them again. "
                    "Set TRT_PIPELINE_CACHE to a writable folder.",
                    stacklevel=2,
                )
