"""`device="cpu"`: find the graph that an engine was built from, by its hash, and run that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from pipeline.errors import EngineError
from pipeline.files import cache_folder, hash_file, read_json_object
from pipeline.graph import cpu, files
from pipeline.runtime.manifest import Manifest


def runner(folder: Path, manifest: Manifest) -> cpu.Runner:
    if not (wanted := manifest.hashes.get("onnx")):
        raise EngineError(f"Engine '{manifest.name}' was not built from an ONNX graph here, so it needs a GPU.")
    for stamp in _stamps(folder):
        hashes = read_json_object(stamp).get("files", {})
        for name in (name for name, digest in hashes.items() if digest == wanted):
            graph = stamp.parent / name
            with contextlib.suppress(FileNotFoundError):
                if hash_file(graph) == wanted and files.hashes(graph).items() <= manifest.hashes.items():
                    return cpu.faithful_runner(graph.with_name(files.MODEL))
    raise EngineError(
        f"device=\"cpu\" runs the graph that engine '{manifest.name}' was built from, which is not kept with the "
        f"engine. It is in no project around {folder} or the working folder, nor in {cache_folder()}. Run `dvc pull` "
        "or `dvc repro` in its project, or repeat the call of `optimize` or `convert` that built it."
    )


def _stamps(folder: Path) -> Iterator[Path]:
    """Yield the stamp of each output that may hold a graph for TensorRT."""
    starts = folder.absolute(), Path.cwd()
    for stage in ("precision", "validate"):
        for root in dict.fromkeys(root for start in starts for root in (start, *start.parents)):
            yield from sorted(root.glob(f"artifacts/{stage}/**/stamp.json"))
        yield from cache_folder().glob(f"steps/{stage}-*/stamp.json")
