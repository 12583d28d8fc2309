"""Time a `dvc repro` that has nothing to do, with 10 models and 30 engines: python -m benchmarks.idle"""

import statistics
import tempfile
from pathlib import Path

from benchmarks import usage
from pipeline.cli import init
from pipeline.files import write_json
from pipeline.stages import runner

MODELS, RUNS = 10, 11
MODEL = {"framework": "onnx", "source": "models/example.py:build", "data": "models/example.py:samples"}


def create(root: Path, models: int, large: bool = False) -> Path:
    """Write a project of small models, with three engines each."""
    init.run(root, None, large)
    engines = {
        f"model{n}-{precision}": {"model": f"model{n}", "precision": precision}
        for n in range(models)
        for precision in ("fp32", "fp16", "bf16")
    }
    write_json(root / "params.yaml", {"models": {f"model{n}": MODEL for n in range(models)}, "engines": engines})
    return root


def _finished(root: Path, large: bool) -> Path:
    create(root, MODELS, large)
    runner.update(root / "params.yaml", "package", run=runner.run_planned)
    usage.of_module("dvc", "commit", "--force", "--quiet", cwd=root)
    return root


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        roots = {
            "init": _finished(Path(folder, "plain"), False),
            "init --large": _finished(Path(folder, "large"), True),
        }
        rounds = [
            [usage.of_module("dvc", "repro", "--quiet", cwd=root)[0] for root in roots.values()]
            for _ in range(1 + RUNS)
        ]
    for title, times in zip(roots, zip(*rounds[1:], strict=True), strict=True):
        print(f"{title}: median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    main()
