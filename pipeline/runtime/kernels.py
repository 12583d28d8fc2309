"""Keep the kernels that TensorRT-RTX compiles on load, so that the next start is quick."""

import hashlib
import os
import warnings
from pathlib import Path
from typing import Any

from pipeline.files import hash_json, write_bytes

_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get("TRT_PIPELINE_CACHE"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(base, "trt-pipeline")


class KernelCache:
    """One file per key: a checksum, then RTX's runtime cache. A damaged file is ignored, and later replaced."""

    def __init__(self, cache: Any, key: list[str]) -> None:
        self._cache = cache
        self._path = cache_folder() / "kernels" / f"{hash_json(key)}.bin"
        self._saved_size = 0
        try:
            stored = self._path.read_bytes()
        except OSError:
            return
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(content).digest() == checksum and cache.deserialize(content):
            self._saved_size = len(content)

    def save(self) -> None:
        """Write the cache, if it has gained kernels."""
        content = bytes(self._cache.serialize())
        if len(content) > self._saved_size:
            self._saved_size = len(content)
            try:
                write_bytes(self._path, hashlib.sha256(content).digest() + content)
            except OSError as error:
                warnings.warn(
                    f"Compiled kernels cannot be kept ({error}), so every start compiles them again. "
                    "Set TRT_PIPELINE_CACHE to a writable folder.",
                    stacklevel=2,
                )
