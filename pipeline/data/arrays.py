"""Read .npy and .npz files a few rows at a time. Nothing is ever unpickled."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from pipeline.errors import PipelineError
from pipeline.files import refuse_lfs_pointer
from pipeline.runtime.manifest import Array

UNNAMED = "arr_0"  # NumPy's own name for an array that was given none


class StoredArray:
    """An array in an open file. Slices along axis 0 are read as they are asked for, quickest in order."""

    def __init__(self, file: IO[bytes], label: str) -> None:
        self._file, self._label = file, label
        with _reading(label):
            version = np.lib.format.read_magic(file)
            header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            self.shape, self._fortran, self.dtype = header(file)
        if self.dtype.hasobject:
            raise PipelineError(
                f"{label} holds Python objects, which are never unpickled because that can run code. "
                "Save numeric arrays; samples of different sizes go in a folder, one file each."
            )
        self._start = file.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self._fortran:  # its rows are spread over the whole file
            self._whole = self.__array__() if self._whole is None else self._whole
            return self._whole[rows]
        first, last, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:])
        return self._read(first * width, (last - first) * width).reshape(last - first, *self.shape[1:])

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self._read(0, math.prod(self.shape)).reshape(self.shape, order="F" if self._fortran else "C")

    def _read(self, first: int, count: int) -> Array:
        with _reading(self._label):
            self._file.seek(self._start + first * self.dtype.itemsize)
            return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)


@contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise PipelineError(
            f"{label} is not a whole NumPy file ({error}). Save it again with np.save or np.savez."
        ) from None


@contextmanager
def opened(path: Path) -> Iterator[dict[str, StoredArray]]:
    """Open the arrays of a file by name."""
    refuse_lfs_pointer(path)
    with ExitStack() as stack:
        if path.suffix.lower() == ".npy":
            yield {UNNAMED: StoredArray(stack.enter_context(path.open("rb")), str(path))}
            return
        with _reading(str(path)):
            archive = stack.enter_context(zipfile.ZipFile(path))
        yield {
            name.removesuffix(".npy"): StoredArray(stack.enter_context(archive.open(name)), f"{path} ({name})")
            for name in archive.namelist()
        }
