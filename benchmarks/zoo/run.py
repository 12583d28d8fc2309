"""Take each architecture to a checked fp16 engine, and record the results in benchmarks/zoo.json.

    python -m benchmarks.zoo.run [--jobs N] [--backend NAME] [CASE...]

Each case runs `pipeline.optimize` in a process of its own. Other cases' results stay as they are. `logmel` needs
torchaudio.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import pipeline
from benchmarks.zoo.cases import CASES
from pipeline.errors import PipelineError
from pipeline.files import read_json, write_json

RESULTS = Path(__file__).parents[1] / "zoo.json"


def _convert(name: str, backend: str) -> dict[str, Any]:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"precision": "fp16", "backend": backend, "search": {"time_limit": 30}, **case.settings}
        try:
            verdict = pipeline.optimize(case.model(), case.samples(), output_dir=Path(folder, name), **settings).verdict
        except PipelineError as error:
            return {"status": "refused", "reason": str(error)}
    kept = {"status", "error", "backend", "gpu", "rewrites", "toolchain"}
    return verdict.model_dump(include=kept | ({"reason"} if verdict.status == "failed" else set()))


def _apart(name: str, backend: str) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_convert, name, backend).result()
        except BrokenProcessPool:
            return {"status": "crashed", "reason": "its process ended"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, row in zip(
            options.cases, pool.map(lambda name: _apart(name, options.backend), options.cases), strict=True
        ):
            print(f"{name}: {row['status']}. {row.get('reason', '')}", flush=True)
            rows = (read_json(RESULTS) if RESULTS.exists() else {}) | {name: {"library": CASES[name].library, **row}}
            write_json(RESULTS, {name: rows[name] for name in CASES if name in rows})


if __name__ == "__main__":
    main()
