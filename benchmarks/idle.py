"""Time a `dvc repro` that has nothing to do, with 10 models and 30 engines: python -m benchmarks.idle"""

import tempfile
from pathlib import Path

from benchmarks import usage
from pipeline.cli import init
from pipeline.files import write_json
from pipeline.stages import runner

MODELS, RUNS = 10, 5
MODEL = {"framework": "onnx", "source": "models/example.py:build", "data": "models/example.py:samples"}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        init.run(root, None)
        engines = {
            f"model{n}-{precision}": {"model": f"model{n}", "precision": precision}
            for n in range(MODELS)
            for precision in ("fp32", "fp16", "bf16")
        }
        write_json(root / "params.yaml", {"models": {f"model{n}": MODEL for n in range(MODELS)}, "engines": engines})
        runner.update(root / "params.yaml", "package", run=runner.run_planned)
        usage.of_module("dvc", "commit", "--force", "--quiet", cwd=root)
        times = [usage.of_module("dvc", "repro", "--quiet", cwd=root)[0] for _ in range(1 + RUNS)][1:]
    print(f"{MODELS} models, {len(engines)} engines: {', '.join(f'{seconds:.2f}' for seconds in sorted(times))} s")


if __name__ == "__main__":
    main()
