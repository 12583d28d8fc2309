"""Time `dvc repro` and `trt-pipeline fleet` on twelve engines, each from nothing: python -m benchmarks.fleet"""

import os
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import usage
from benchmarks.idle import create
from pipeline.files import hash_file, read_json
from pipeline.runtime import cuda

MODELS = 4


def main() -> None:
    seconds, engines = {}, []
    with tempfile.TemporaryDirectory() as folder:
        # The fleet goes first, so that it is the one to find the system's caches cold.
        for command in ("pipeline fleet", "dvc repro"):
            root = create(Path(folder, command.split()[0]), MODELS)
            os.environ["TRT_PIPELINE_CACHE"] = str(root / "artifacts" / ".local")
            seconds[command] = usage.of_module(*command.split(), cwd=root)[0]
            statuses = Counter(e["status"] for e in read_json(root / "reports/metrics.json")["engines"].values())
            print(f"{command}: {seconds[command]:.1f} s, {dict(statuses)}", flush=True)
            engines.append(
                {file.parent.name: hash_file(file) for file in root.glob("artifacts/engines/*/model.engine")}
            )
    ratio, machine = seconds["dvc repro"] / seconds["pipeline fleet"], cuda.find_gpu() or "No GPU"
    print(f"{machine}, {os.cpu_count()} cores: {ratio:.1f} times as fast. Equal engines: {engines[0] == engines[1]}.")


if __name__ == "__main__":
    main()
