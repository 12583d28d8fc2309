"""Race each application in examples/applications against PyTorch, and add its rows to benchmarks/jobs.json.

python -m benchmarks.jobs.applications [NAME...]
"""

from __future__ import annotations

import argparse
import functools
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import pipeline
from benchmarks.jobs import contest, run
from pipeline.apps import modules
from pipeline.files import cache_folder

_EXAMPLES = Path(__file__).parents[2] / "examples" / "applications"
_COMPILED = {  # the modules that an expert would compile, and whether their shapes change
    "sam": (["self"], False),
    "diffusion": (["unet", "vae.decoder"], False),
    "sentences": (["0.model"], True),
    "ner": (["model"], True),
    "translate": (["encoder", "decoder"], True),
}


def _peers(name: str, example: dict[str, Any]) -> Iterator[tuple[str, float]]:
    def build() -> Any:
        return example["build"]().bfloat16() if name == "translate" else example["build"]()

    def seconds(app: Any) -> float:
        for _ in range(3):
            example["run"](app)
        return contest.seconds(functools.partial(example["run"], app))

    yield f"eager {'bf16' if name == 'translate' else 'fp16'}", seconds(build())
    (paths, dynamic), times = _COMPILED[name], []
    for mode in ("default", "reduce-overhead")[
        : 1 if name == "translate" else 2
    ]:  # CUDA graphs would overwrite its cache
        held = modules.every(app := build())
        for module in (held[path] for path in paths):
            module.forward = torch.compile(module.forward, mode=mode, dynamic=dynamic and mode == "default")
        times.append(seconds(app))
        torch.compiler.reset()
    yield "torch.compile", min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(_COMPILED), metavar="NAME", help=", ".join(_COMPILED))
    failures = 0
    for name in parser.parse_args().names:
        example, folder = (
            runpy.run_path(str(_EXAMPLES / f"{name}_app.py")),
            cache_folder() / "benchmarks" / f"app-{name}",
        )
        done = pipeline.accelerate(app := example["build"](), example["run"], precision="fp16", output_dir=folder)
        print(f"{name}: {done.status}, with {list(done.parts)}. {done.left}", flush=True)
        if done.status != "passed":
            failures += 1
            continue
        ours = contest.seconds(functools.partial(example["run"], app))
        done.undo()
        own = {"job": f"app-{name}", "ours": round(1 / ours, 2), "share_of_limit": None, "parts": list(done.parts)}
        own["answers"] = {"agree": True, "error": done.error}
        rows = [
            {**own, "peer": peer, "theirs": round(1 / theirs, 2), "ratio": round(theirs / ours, 2)}
            for peer, theirs in _peers(name, example)
        ]
        run.save(rows, next(iter(done.parts.values())).verdict.toolchain)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
