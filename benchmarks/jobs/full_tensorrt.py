"""`embed-sentences` on full TensorRT, whose interpreter may have no PyTorch.

python -m benchmarks.jobs.full_tensorrt FOLDER   times the project's engine there, and prints a line of JSON
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import tasks
from pipeline.api.request import of_address
from pipeline.data import texts
from pipeline.files import write_json

_FROZEN = {"TRT_PIPELINE_FROZEN": "1"}


def build(python: str, source: str, samples: Sequence[str], folder: Path) -> None:
    """The graph is prepared in this interpreter."""
    model = {"source": source, "task": "embedding", "data": "samples.jsonl", **of_address(source, {})}
    engine = {"model": "minilm", "precision": "fp16", "backend": "tensorrt"}
    write_json(folder / "params.yaml", {"models": {"minilm": model}, "engines": {"minilm": engine}})
    texts.write(samples, folder / "samples.jsonl")
    environment = {**os.environ, "PYTHONPATH": os.environ.get("PYTHONPATH", str(Path.cwd()))}
    for interpreter, stage, own in ((sys.executable, "precision", {}), (python, "validate", _FROZEN)):
        subprocess.run([interpreter, "-m", f"pipeline.stages.{stage}"], cwd=folder, env=environment | own, check=True)


def timed(python: str, sentences: Sequence[str], folder: Path) -> tuple[dict[str, Any], Any]:
    """Return the rate with the toolchain, and the vectors."""
    texts.write(sentences, folder / "sentences.jsonl")
    printed = subprocess.run([python, "-m", __name__, str(folder)], stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1]), np.load(folder / "vectors.npy")


def main(folder: Path) -> None:
    sentences = list(texts.read([folder / "sentences.jsonl"]))
    with tasks.load(folder / "artifacts/validate/minilm", require_passed=True) as task:
        np.save(folder / "vectors.npy", task.predict(sentences))
        seconds = statistics.median(timeit.repeat(lambda: task.predict(sentences), "gc.enable()", repeat=7, number=1))
        print(json.dumps({"ours": round(len(sentences) / seconds, 1), "toolchain": task.engines[0].manifest.toolchain}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
