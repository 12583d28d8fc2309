"""Files as values, so that they can travel through Ray's object store."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from pipeline.files import visible_files
from pipeline.runtime.manifest import Array

FileBundle = dict[str, Array]  # bytes by relative path. Ray shares arrays between processes, and would copy `bytes`.


def pack(base: Path, paths: Iterable[Path]) -> FileBundle:
    """Read files, and all that folders hold. A folder's hidden files stay behind, as its hash leaves them out."""
    files = (file for path in paths for file in (visible_files(path) if path.is_dir() else [path]))
    return {Path(os.path.relpath(file, base)).as_posix(): np.fromfile(file, np.uint8) for file in files}


def unpack(bundle: FileBundle, base: Path) -> None:
    for name, content in bundle.items():
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_bytes(content.data)
