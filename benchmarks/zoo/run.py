"""Take each architecture to a checked fp16 engine, and record the results in benchmarks/zoo.json.

    python -m benchmarks.zoo.run [--jobs N] [--backend NAME] [--target PYTHON] [CASE...]

Each case runs `pipeline.optimize` in a process of its own. Other cases' results stay as they are. `logmel` needs
torchaudio. With `--target`, a case is a project instead: this interpreter prepares its graph, and that one builds and
validates the engine. That is for TensorRT 8.6, whose environment needs no PyTorch.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import pipeline
from benchmarks.zoo.cases import CASES
from pipeline.config.model import ModelSettings
from pipeline.errors import PipelineError
from pipeline.files import read_json, write_json
from pipeline.results import VERDICT, Verdict

RESULTS = Path(__file__).parents[1] / "zoo.json"


_MODEL_FILE = """from benchmarks.zoo.cases import CASES
def model(): return CASES[{0!r}].model()
def samples(): return CASES[{0!r}].samples()
"""


def _as_project(name: str, settings: dict[str, Any], folder: Path, target: str) -> Verdict:
    (folder / "case.py").write_text(_MODEL_FILE.format(name), encoding="utf-8")
    model = {"framework": "torch", "source": "case.py:model", "data": "case.py:samples"}
    model |= {key: settings.pop(key) for key in settings.keys() & ModelSettings.model_fields}
    write_json(folder / "params.yaml", {"models": {name: model}, "engines": {name: {"model": name, **settings}}})
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(RESULTS.parents[1])]))
    for python, stage, frozen in ((sys.executable, "precision", ""), (target, "validate", "1")):
        environment = {**os.environ, "PYTHONPATH": search_path, "TRT_PIPELINE_FROZEN": frozen}
        command = [python, "-m", f"pipeline.stages.{stage}"]
        ended = subprocess.run(command, cwd=folder, env=environment, stderr=subprocess.PIPE, encoding="utf-8")
        if (verdict := folder / "artifacts/validate" / name / VERDICT).exists():
            return Verdict.load(verdict)
        if ended.returncode:
            break
    raise PipelineError(ended.stderr)


def _convert(name: str, backend: str, target: str | None) -> dict[str, Any]:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"precision": "fp16", "backend": backend, "search": {"time_limit": 30}, **case.settings}
        (folder := Path(scratch, name)).mkdir()
        try:
            if target:
                verdict = _as_project(name, settings, folder, target)
            else:
                verdict = pipeline.optimize(case.model(), case.samples(), output_dir=folder, **settings).verdict
        except PipelineError as error:
            return {"status": "refused", "reason": str(error)}
    kept = {"status", "error", "backend", "gpu", "rewrites", "toolchain"}
    return verdict.model_dump(include=kept | ({"reason"} if verdict.status == "failed" else set()))


def _apart(name: str, backend: str, target: str | None) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_convert, name, backend, target).result()
        except Exception as error:
            return {"status": "crashed", "reason": repr(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--target", metavar="PYTHON")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        names = {pool.submit(_apart, name, options.backend, options.target): name for name in options.cases}
        for job in as_completed(names):
            name, row = names[job], job.result()
            print(f"{name}: {row['status']}. {row.get('reason', '')}", flush=True)
            rows = (read_json(RESULTS) if RESULTS.exists() else {}) | {name: {"library": CASES[name].library, **row}}
            write_json(RESULTS, {name: rows[name] for name in CASES if name in rows})


if __name__ == "__main__":
    main()
