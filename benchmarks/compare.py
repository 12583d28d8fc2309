"""Race the runtime against its peers on this machine's GPU, and write results.json: python -m benchmarks.compare"""

from __future__ import annotations

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import polygraphy
import torch
import transformers

from benchmarks import contests, table
from pipeline.files import read_json, write_json
from pipeline.plan import params, planner
from pipeline.runtime import Manifest, cuda
from pipeline.stages import runner

PARAMS = Path(__file__).parent / "project" / "params.yaml"
LAYOUT = runner.layout_of(PARAMS)
MIXED = "bert-mixed"


def build(name: str) -> None:
    runner.update(PARAMS, "validate", [name], run=runner.run_planned, exclusive=False)
    verdict = read_json(LAYOUT.output("validate", name) / "verdict.json")
    if verdict["status"] != "passed":
        raise SystemExit(f"{name} is {verdict['status']}: {verdict['reason']}")


def contest(name: str, batch: int, built: Any, barrier: Any, turn: Any) -> dict[str, Any]:
    """Compile beside the builds and the other contests, and then time with the GPU and the cores to itself."""
    folder = LAYOUT.output("build", name)
    try:
        try:
            compiled = [] if name == MIXED else contests.compile_with_torch(name, batch)
            built.wait()
            time = contests.against_peers(name, folder, batch, compiled) if compiled else contests.mixed_lengths(folder)
        finally:
            barrier.wait()
        with turn:
            result = time()
            print(name, result, flush=True)
        return result
    finally:
        barrier.wait()  # freeing memory would disturb whoever is timing


def start_times() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:

        def start(*flags: str) -> float:
            command = [sys.executable, "-m", "benchmarks.start", str(LAYOUT.output("build", "resnet50")), *flags]
            return float(subprocess.check_output(command, env={**os.environ, "TRT_PIPELINE_CACHE": cache}))

        cold = start()
        return {
            "cold": cold,
            "warm": sorted(start() for _ in range(3))[1],
            "warm, CUDA running": sorted(start("--cuda-running") for _ in range(3))[1],
        }


def main() -> None:
    gpu, names = cuda.describe(), [*contests.MODELS, MIXED]
    planner.write(planner.make(params.load(PARAMS)), LAYOUT)
    spawn = multiprocessing.get_context("spawn")
    entries = [*itertools.product(contests.MODELS, contests.BATCHES), (MIXED, 1)]
    with spawn.Manager() as manager, ProcessPoolExecutor(len(entries), spawn) as pool:
        built, ready, turn = manager.Event(), manager.Barrier(len(entries)), manager.Lock()
        futures = [pool.submit(contest, name, batch, built, ready, turn) for name, batch in entries]
        try:
            with ProcessPoolExecutor(len(names), spawn) as builders:
                list(builders.map(build, names))
        finally:
            built.set()
        *times, mixed = [future.result() for future in futures]
    versions = {module.__name__: module.__version__ for module in (torch, transformers, polygraphy)}
    results = {
        "gpu": gpu.name,
        "versions": Manifest.load(LAYOUT.output("build", "resnet50")).toolchain | versions,
        "ratios": table.ratios(times),
        "times": times,
        "mixed_lengths_ms": mixed,
        "resnet50_start_s": start_times(),
        "tuning": {name: read_json(LAYOUT.output("build", name) / "tuning.json")["tuning"] for name in contests.MODELS},
    }
    write_json(table.RESULTS, results)
    print(table.render(results))


if __name__ == "__main__":
    main()
