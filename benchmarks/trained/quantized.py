"""Quantize three trained transformers, score them on held-out data, and write benchmarks/quantized.json.

python -m benchmarks.trained.quantized --stsb FOLDER --sst2 FOLDER --photos FOLDER --speech FOLDER [MODEL...]

The graphs run on the CPU. With `--tensorrt PYTHON`, that interpreter also builds and times the fp16 and int8 engines.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import spearmanr

from benchmarks.jobs import photos, texts
from benchmarks.trained import cases, run
from pipeline import tasks
from pipeline.api.request import of_address
from pipeline.data import raw
from pipeline.files import read_json, read_json_object, write_json
from pipeline.runtime.manifest import Manifest

RESULTS = Path(__file__).parents[1] / "quantized.json"
_SEARCH = {"search": {"min_share": 0.8, "time_limit": 1800}}  # so that no machine cuts the search short
_SERVE = """import json, sys; from pipeline import tasks
with tasks.load(sys.argv[1], allow_failed=True) as task:
    print(json.dumps(task.predict(json.load(sys.stdin)), default=lambda vector: vector.tolist()))"""


class Case(NamedTuple):
    settings: dict[str, Any]
    samples: Sequence[Any]
    held_out: Sequence[Any]
    score: Callable[[Sequence[Any], Sequence[str]], float]  # of the answers, given the names of the labels


def _accuracy(labels: Sequence[int]) -> Callable[[Sequence[Any], Sequence[str]], float]:
    return lambda found, names: float(
        np.mean([own[0]["label"] == names[n] for own, n in zip(found, labels, strict=True)])
    )


def _case(model: str, options: argparse.Namespace) -> Case:
    if model == cases.VIT:
        files, numbers = photos.files(options.photos), range(1, 1000, 2)
        settings: dict[str, Any] = {"task": "classification", "dims": {"batch": {"opt": [8], "max": 8}}}
        return Case(settings, files[::32], [str(files[n]) for n in numbers], _accuracy(numbers))
    settings = {"max_length": 64, "dims": {"batch": {"opt": [64]}, "sequence": {"opt": [64]}}}
    if model == cases.SST2:
        reviews, labels = zip(*cases.reviews(options), strict=True)
        return Case({**settings, "task": "classification"}, reviews[:128], reviews[128:], _accuracy(labels[128:]))
    with (options.stsb / "stsb-en-test.csv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file))

    def spearman(found: Sequence[Any], _: object) -> float:
        return float(spearmanr(np.multiply(found[::2], found[1::2]).sum(axis=1), [float(row[2]) for row in rows])[0])

    samples = texts.Corpus(options.stsb).sentences[::90]
    return Case({**settings, "task": "embedding"}, samples, [text for row in rows for text in row[:2]], spearman)


def _project(model: str, case: Case, backend: str, precisions: Sequence[str], root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    if not (root / "samples").exists():
        raw.write(case.samples, root / "samples", raw.kind_of(case.samples))
    own = {"source": (address := f"hf://{model}"), "data": "samples", **of_address(address, {}), **case.settings}
    engines = {name: {"model": "m", "precision": name, "backend": backend, **_SEARCH} for name in precisions}
    write_json(root / "params.yaml", {"models": {"m": own}, "engines": engines})
    return root


def _python(python: str, root: Path, *arguments: str, given: str = "") -> bytes:
    frozen, search_path = python != sys.executable, os.environ.get("PYTHONPATH", str(RESULTS.parents[1]))
    environment = {**os.environ, "PYTHONPATH": search_path, "TRT_PIPELINE_FROZEN": "1" * frozen}
    options: dict[str, Any] = {"input": given.encode(), "stdout": subprocess.PIPE} if given else {}
    return subprocess.run([python, *arguments], cwd=root, env=environment, check=True, **options).stdout or b""


def _row(root: Path, precision: str, case: Case, answers: Sequence[Any]) -> dict[str, Any]:
    verdict = read_json((folder := root / "artifacts/validate" / precision) / "verdict.json")
    score = case.score(answers, Manifest.load(folder).task.get("labels", ()))
    kept = {key: verdict.get(key) for key in ("status", "error", "low_precision_share", "gpu", "toolchain")}
    return {"score": round(100 * score, 2), "held_out": len(answers), **kept}


def _on_the_cpu(model: str, case: Case, root: Path) -> dict[str, Any]:
    rows, precisions = {}, ("fp32", "int8", "fp8")
    _python(sys.executable, _project(model, case, "rtx", precisions, root), "-m", "pipeline.stages.validate")
    for precision in precisions:
        with tasks.load(root / "artifacts/validate" / precision, "cpu", allow_failed=True) as task:
            rows[precision] = _row(root, precision, case, task.predict(case.held_out))
    return rows


def _on_tensorrt(model: str, case: Case, root: Path, python: str) -> dict[str, Any]:
    rows, precisions = {}, ("fp16", "int8")
    _python(sys.executable, _project(model, case, "tensorrt", precisions, root), "-m", "pipeline.stages.precision")
    _python(python, root, "-m", "pipeline.stages.benchmark")
    for precision in precisions:
        printed = _python(
            python, root, "-c", _SERVE, f"artifacts/validate/{precision}", given=json.dumps(case.held_out)
        )
        (timing,) = read_json(root / "artifacts/benchmark" / precision / "benchmark.json")["timings"].values()
        rows[precision] = _row(root, precision, case, json.loads(printed.splitlines()[-1])) | {
            "ms": timing["device_ms"]
        }
    return rows


def main() -> None:
    (parser := run.parser_of(__doc__)).add_argument("--tensorrt", metavar="PYTHON")
    options = parser.parse_args()
    for model in (own for own in (cases.SST2, texts.MINILM, cases.VIT) if any(part in own for part in options.models)):
        case, where = _case(model, options), "tensorrt" if options.tensorrt else "cpu"
        root = options.work.absolute() / "quantized" / where / model
        rows = _on_tensorrt(model, case, root, options.tensorrt) if options.tensorrt else _on_the_cpu(model, case, root)
        print(f"{model}: {rows}", flush=True)
        results = read_json_object(RESULTS)
        write_json(RESULTS, results | {model: results.get(model, {}) | {where: rows}})


if __name__ == "__main__":
    main()
