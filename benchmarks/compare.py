"""Race the runtime against its peers on this machine's GPU, and write results.json.

python -m benchmarks.compare [--tensorrt PYTHON]
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import polygraphy
import torch
import transformers

from benchmarks import contests, engines, full_tensorrt, table
from pipeline.files import write_json
from pipeline.project import params
from pipeline.runtime import cuda

PARAMS = Path(__file__).parent / "project" / "params.yaml"
_BATCHES = (1, 32)


class Contest(NamedTuple):
    model: str
    batch: int
    set_up: Callable[..., contests.Timing]
    engine: str | None = None


CONTESTS = [
    *(Contest(model, batch, contests.against_peers, model) for model in contests.MODELS for batch in _BATCHES),
    Contest("resnet50", 32, partial(contests.alone, on_gpu=False), "resnet50-fp16-io"),
    Contest("bert-base", 32, partial(contests.alone, on_gpu=True), "bert-base-fp8"),
    *(Contest(model, 1, contests.concurrent, model) for model in ("resnet50", "bert-base")),
    Contest("bert-base", 1, contests.mixed_lengths, "bert-mixed"),
    *(
        Contest(model, batch, partial(contests.torch_compile, max_autotune=autotune))
        for model, batch, autotune in itertools.product(("resnet50", "bert-base"), _BATCHES, (True, False))
    ),
]


def run(contest: Contest, barrier: Any, turn: Any) -> dict[str, Any] | None:
    """Set up beside the other contests, and then time with the GPU and the cores to itself.

    `torch.compile` times its kernels before any engine is built, so that neither disturbs the other's choices.
    A contest that fails gives None, and does not cost the others their results.
    """
    entry: dict[str, Any] = {"model": contest.model, "batch": contest.batch}
    try:
        try:
            try:
                if not contest.engine:
                    measure = contest.set_up(contest.model, contest.batch)
            finally:
                barrier.wait()  # all are compiled
                barrier.wait()  # all are built
            if contest.engine:
                folder, about = engines.validated(PARAMS, contest.engine)
                measure, entry = contest.set_up(contest.model, contest.batch, folder), entry | about
        finally:
            barrier.wait()
        with turn:
            print(json.dumps(entry := entry | measure()), flush=True)
        return entry
    except (Exception, SystemExit):
        traceback.print_exc()
        return None
    finally:
        barrier.wait()  # freeing memory would disturb whoever is timing


def on_tensorrt(python: str, *arguments: str) -> str | None:
    command = [python, "-m", full_tensorrt.__name__, *arguments]
    ended = subprocess.run(command, env={**os.environ, "TRT_PIPELINE_FROZEN": "1"}, stdout=subprocess.PIPE, text=True)
    print(ended.stdout, flush=True)
    return None if ended.returncode else ended.stdout


def update(project: Path, stage: str, jobs: int | None = None) -> None:
    try:
        engines.update(project, stage, jobs)
    except Exception:
        traceback.print_exc()


def start_times() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:

        def start(*flags: str) -> float:
            command = [sys.executable, "-m", "benchmarks.start", str(engines.validated(PARAMS, "resnet50")[0]), *flags]
            return float(subprocess.check_output(command, env={**os.environ, "TRT_PIPELINE_CACHE": cache}))

        cold = start()
        return {
            "cold": cold,
            "warm": sorted(start() for _ in range(3))[1],
            "warm, CUDA running": sorted(start("--cuda-running") for _ in range(3))[1],
        }


def main(tensorrt: str | None) -> None:
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(CONTESTS), spawn) as pool:
        barrier, turn = manager.Barrier(len(CONTESTS) + 1), manager.Lock()
        futures = [pool.submit(run, contest, barrier, turn) for contest in CONTESTS]
        with ThreadPoolExecutor() as threads:
            for project in (PARAMS, full_tensorrt.PARAMS) if tensorrt else (PARAMS,):
                threads.submit(update, project, "precision")
        barrier.wait()
        update(PARAMS, "build")
        update(PARAMS, "validate", jobs=1)  # it times padded and split batches by the clock on the wall
        if tensorrt:
            on_tensorrt(tensorrt)
        for _ in ("built", "set up", "timed"):
            barrier.wait()
        times = [future.result() for future in futures]
    for name in params.load(full_tensorrt.PARAMS).engines if tensorrt else ():
        times.append(json.loads(line.splitlines()[-1]) if (line := on_tensorrt(str(tensorrt), name)) else None)
    versions = {module.__name__: module.__version__ for module in (torch, transformers, polygraphy)}
    finished = list(filter(None, times))
    for entry in finished:
        versions |= entry.pop("toolchain", {})
    results = {"gpu": cuda.describe().name, "versions": versions, "ratios": table.ratios(finished), "times": finished}
    write_json(table.RESULTS, results | {"resnet50_start_s": start_times()})
    if None in times:
        sys.exit(f"{times.count(None)} contests have failed, and are missing from {table.RESULTS}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensorrt", metavar="PYTHON", help="an interpreter that has full TensorRT and this package")
    main(parser.parse_args().tensorrt)
