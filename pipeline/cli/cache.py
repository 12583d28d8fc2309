"""`trt-pipeline cache`: show what the user's cache holds, or clear it."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from pipeline.api import scratch, step_cache
from pipeline.console import say
from pipeline.files import cache_folder, visible_files
from pipeline.runtime.manifest import FILE_NAME

_MEANINGS = {
    "steps": "the steps that `optimize` and `convert` reuse",
    "kernels": "the kernels that TensorRT-RTX has compiled",
    "timings": "TensorRT's layer timings",
    "engines": "the engines of `optimize` with no `output_dir`",
}
_HASH = "[0-9a-f]" * 16


def run(action: str, engines: bool, as_json: bool) -> None:
    if action == "clear":
        with scratch.folder():  # which removes what killed calls have left
            for path in (path for kind, own in _contents().items() if engines or kind != "engines" for path in own):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    parts = {kind: {"entries": len(own), "bytes": _size(own)} for kind, own in _contents().items()}
    if as_json:
        say(json.dumps({"folder": str(cache_folder()), "limit_bytes": step_cache.limit(), **parts}, indent=2))
        return
    say(f"{cache_folder()}, whose steps are kept within {step_cache.limit() / 2**30:.3g} GiB ({step_cache.LIMIT}):")
    for kind, part in parts.items():
        say(f"  {kind:8}{part['entries']:6} entries{part['bytes'] / 2**20:10.1f} MiB  {_MEANINGS[kind]}")


def _contents() -> dict[str, list[Path]]:
    """The folder may hold the user's own files too."""
    return {
        "steps": step_cache.StepCache().entries(),
        **{kind: list(cache_folder().glob(f"{kind}/{_HASH * 4}.bin")) for kind in ("kernels", "timings")},
        "engines": [file.parent for file in cache_folder().glob(f"engines/{_HASH}*/{FILE_NAME}")],
    }


def _size(paths: list[Path]) -> int:
    files = (file for path in paths for file in (visible_files(path) if path.is_dir() else [path]))
    return sum({stat.st_ino: stat.st_size for stat in map(Path.stat, files)}.values())
