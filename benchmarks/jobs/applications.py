"""Race each application in examples/applications against PyTorch, and add its rows to benchmarks/jobs.json.

python -m benchmarks.jobs.applications [NAME...]

Another process builds the engines while the peers compile. They are then attached, and all is timed in this one.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import runpy
import statistics
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import pipeline
from benchmarks.jobs import contest, run
from pipeline.apps import modules
from pipeline.files import cache_folder

_EXAMPLES = Path(__file__).parents[2] / "examples" / "applications"
_COMPILED = {  # the modules that an expert would compile
    "sam": ["self"],
    "diffusion": ["unet", "vae.decoder"],
    "sentences": ["0.model"],
    "ner": ["model"],
    "translate": [],  # with a static cache, Transformers compiles the decoder itself
}
_WARM_UPS, _TURNS = 3, 15  # the sides take turns, as a CPU's speed can drift by more than they differ
Example = dict[str, Any]


def _example(name: str) -> Example:
    return runpy.run_path(str(_EXAMPLES / f"{name}_app.py"))


def _accelerated(name: str, folder: Path) -> dict[str, Any] | None:
    example = _example(name)
    done = pipeline.accelerate(example["build"](), example["run"], precision="fp16", output_dir=folder, verbose=True)
    print(f"{name}: {done.status}, with {list(done.parts)}. {done.left}", flush=True)
    found = {"parts": list(done.parts), "answers": {"agree": True, "error": done.error}}
    return found if done.status == "passed" else None


def _peers(name: str, example: Example) -> Iterator[tuple[str, contest.Call]]:
    """`torch.compile` gets CUDA graphs, and kernels for each shape."""
    eager, compiled = (example["build"]() for _ in range(2))
    if name == "translate":
        eager.bfloat16()
        compiled.bfloat16().generation_config.cache_implementation = "static"
    for module in map(modules.every(compiled).__getitem__, _COMPILED[name]):
        module.forward = torch.compile(module.forward, mode="reduce-overhead", dynamic=False)
    for peer, app in ((f"eager {'bf16' if name == 'translate' else 'fp16'}", eager), ("torch.compile", compiled)):
        try:
            for _ in range(_WARM_UPS):
                example["run"](app)
        except Exception:  # the other races go on
            traceback.print_exc()
        else:
            yield peer, functools.partial(example["run"], app)


def _race(name: str, example: Example, folder: Path, peers: dict[str, contest.Call], built: dict[str, Any]) -> None:
    with pipeline.attach(app := example["build"](), folder, require_passed=True) as attached:
        for _ in range(_WARM_UPS):
            example["run"](app)
        sides: dict[str, contest.Call] = {"ours": functools.partial(example["run"], app), **peers}
        turns = [{side: contest.seconds(call, rounds=3) for side, call in sides.items()} for _ in range(_TURNS)]
        toolchain = next(iter(attached.engines.values())).engine.manifest.toolchain
        calls = [sum(own[where] for own in attached.calls.values()) for where in ("engine", "pytorch")]
    times = {side: statistics.median(turn[side] for turn in turns) for side in sides}
    ours = times.pop("ours")
    own = {"job": f"app-{name}", "ours": round(1 / ours, 2), "share_of_limit": None, **built}
    own["engine_calls"] = round(calls[0] / sum(calls), 2)
    rows = [
        {**own, "peer": peer, "theirs": round(1 / theirs, 2), "ratio": round(theirs / ours, 2)}
        for peer, theirs in times.items()
    ]
    run.save(rows, toolchain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(_COMPILED), metavar="NAME", help=", ".join(_COMPILED))
    torch._dynamo.config.recompile_limit, failures = 64, 0
    for name in parser.parse_args().names:
        folder = cache_folder() / "benchmarks" / f"app-{name}"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            building = process.submit(_accelerated, name, folder)
            peers = dict(_peers(name, example := _example(name)))
        if built := building.result():
            _race(name, example, folder, peers, built)
        failures += not built or len(peers) < 2
        torch.compiler.reset()
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
