"""Take 2.5 GB of PyTorch weights through `dvc repro`, and report each stage's peak memory and an idle run's time.

It needs Linux and about 35 GB of free disk: python -m benchmarks.large_model [--precision fp16]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import usage
from pipeline.cli import init
from pipeline.workflow.declarations import STEPS

SOURCE = """
import torch

def build():
    return torch.nn.Sequential(*(m for _ in range(38) for m in (torch.nn.Linear(4096, 4096), torch.nn.LayerNorm(4096))))

def samples():
    yield {"x": torch.randn(4, 4096)}

if __name__ == "__main__":
    torch.save(build().state_dict(), "models/weights.pt")
"""
PARAMS = """
models:
  large: {{framework: torch, source: "models/net.py:build", weights: models/weights.pt, data: "models/net.py:samples"}}
engines:
  large: {{model: large, precision: {precision}}}
"""


def repro(root: Path, *targets: str) -> tuple[float, int]:
    return usage.of_module("dvc", "repro", "--quiet", *targets, cwd=root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp32")
    precision = parser.parse_args().precision
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "models").mkdir()
        (root / "models/net.py").write_text(SOURCE)
        (root / "params.yaml").write_text(PARAMS.format(precision=precision))
        subprocess.run([sys.executable, "models/net.py"], cwd=root, check=True)
        init.run(root, None)
        size = (root / "models/weights.pt").stat().st_size
        runs = {stage: repro(root, stage) for stage in STEPS}
        idle = [repro(root)[0] for _ in range(3)]
    print(f"\n{size / 1e9:.2f} GB of weights, {precision}")
    for stage, (seconds, peak) in runs.items():
        print(f"{stage:10} {seconds:6.0f} s {peak / 1e9:6.2f} GB {peak / size:5.2f} x the weights")
    print("idle dvc repro:", ", ".join(f"{seconds:.2f} s" for seconds in idle))


if __name__ == "__main__":
    main()
