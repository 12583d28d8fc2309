"""Time the way from a model to a checked engine, against the tools that people use instead.

    python -m benchmarks.conversion [--release FOLDER] [CASE...]

Each case runs its commands as new processes, in turns, and prints the median times and their ratio. `--release` is a
checkout of an earlier trt-pipeline, for the `dvc` case to compare with.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx

from pipeline.cli import init
from pipeline.files import write_json

Command = tuple[list[str], dict[str, str]]  # the arguments of `python`, and more environment variables
Case = Callable[[Path, Path | None], Iterator[tuple[str, Command]]]

_RESNET = Path(__file__).with_name("resnet50_conversion.py")


def _layers(path: Path, count: int, batch: int | str = "batch") -> None:
    """Write a chain of small nodes: MatMul and Relu in turns."""
    steps = (f"Relu(v{n})" if n % 2 else f"MatMul(v{n}, w)" for n in range(count))
    body = " ".join(f"v{n + 1} = {step}" for n, step in enumerate(steps))
    header = f'<ir_version: 10, opset_import: ["": 17]> chain (float[{batch}, 8] v0) => (float[{batch}, 8] v{count})'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    weight = np.eye(8, dtype=np.float32)[::-1]
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def resnet50(folder: Path, release: Path | None) -> Iterator[tuple[str, Command]]:
    (folder / "nets.py").write_bytes(_RESNET.read_bytes())
    model = {"framework": "torch", "source": "nets.py:build", "data": "nets.py:samples"}
    write_json(folder / "params.yaml", {"models": {"m": model}, "engines": {"e": {"model": "m", "precision": "fp16"}}})
    yield "a script", (["nets.py", "script"], {})
    yield "pipeline.stages.validate", (["-m", "pipeline.stages.validate"], {})
    yield "pipeline.optimize", (["nets.py", "optimize"], {})


def again(folder: Path, release: Path | None) -> Iterator[tuple[str, Command]]:
    """ResNet-50 as an ONNX file, twice with one cache."""
    import torch

    from benchmarks import resnet50_conversion as resnet

    feed, batch = next(resnet.samples()), {0: torch.export.Dim.DYNAMIC}
    torch.onnx.export(resnet.build(), (feed["x"][:2],), folder / "m.onnx", dynamic_shapes=(batch,), verbose=False)
    np.save(folder / "x.npy", feed["x"].numpy())
    call = "import pipeline; pipeline.optimize('m.onnx', 'x.npy', precision='fp16', output_dir='net')"
    for title in ("the first call", "the same call again"):
        yield title, (["-c", call], {"TRT_PIPELINE_CACHE": str(folder / "shared")})


def convert(folder: Path, release: Path | None) -> Iterator[tuple[str, Command]]:
    _layers(folder / "m.onnx", 1, batch=1)
    polygraphy = "import sys; from polygraphy.tools import main; sys.exit(main())"
    arguments = ["convert", "m.onnx", "--convert-to=trt", "--output=peer.trt"]
    yield "polygraphy convert", (["-c", polygraphy, *arguments], {"POLYGRAPHY_USE_TENSORRT_RTX": "1"})
    yield "convert --fp16", (["-m", "pipeline", "convert", "m.onnx", "--fp16", "-o", "m.trt"], {})


def dvc(folder: Path, release: Path | None) -> Iterator[tuple[str, Command]]:
    engines = {precision: {"model": "m", "precision": precision} for precision in ("fp32", "fp16")}
    for title, checkout in (("the earlier release", release), ("dvc repro", Path(__file__).parents[1])):
        if checkout:
            _layers((root := folder / title) / "models/m.onnx", 1)
            write_json(
                root / "params.yaml",
                {"models": {"m": {"framework": "onnx", "source": "models/m.onnx"}}, "engines": engines},
            )
            init.run(root, None)
            path = os.pathsep.join(filter(None, [str(checkout.absolute()), os.environ.get("PYTHONPATH")]))
            yield title, (["-m", "dvc", "--cd", title, "repro"], {"PYTHONPATH": path})


def chain(folder: Path, release: Path | None) -> Iterator[tuple[str, Command]]:
    for count in (500, 5000):
        _layers(folder / f"{count}.onnx", count)
        yield f"{count} nodes", (["-m", "pipeline", "convert", f"{count}.onnx", "--fp16"], {})


CASES: dict[str, Case] = {case.__name__: case for case in (resnet50, again, convert, dvc, chain)}


def _round(case: Case, release: Path | None) -> dict[str, float]:
    """Every round starts from an empty folder and empty caches, so nothing is restored from an earlier one."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for title, (arguments, variables) in case(Path(folder), release):
            start = time.perf_counter()
            done = subprocess.run(
                [sys.executable, *arguments],
                cwd=folder,
                env=os.environ | {"TRT_PIPELINE_CACHE": str(Path(folder, "caches", title))} | variables,
                capture_output=True,
                text=True,
                check=False,
            )
            seconds[title] = time.perf_counter() - start
            if done.returncode:
                sys.exit(f"{title} failed:\n{done.stdout}{done.stderr}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--release", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.cases:
        with contextlib.redirect_stdout(io.StringIO()):
            rounds = [_round(CASES[name], options.release) for _ in range(options.rounds)]
        medians = {title: statistics.median(times[title] for times in rounds) for title in rounds[0]}
        for title, seconds in medians.items():
            print(f"{name}: {title}: {seconds:.2f} s, {seconds / next(iter(medians.values())):.2f}x", flush=True)


if __name__ == "__main__":
    main()
