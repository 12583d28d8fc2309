"""Time the precision stage of a model that misses its budget unrepaired: python -m benchmarks.repair [ENGINE]

It needs Linux. The engines are those of precisions/params.yaml.
"""

import shutil
import sys

from benchmarks import usage
from benchmarks.prediction import LAYOUT, PARAMS
from pipeline.files import read_json
from pipeline.project import params
from pipeline.stages import runner


def main(name: str = "distilbert-fp16-repaired") -> None:
    runner.update(PARAMS, "simplify", [params.load(PARAMS).engines[name].model])
    runner.update(PARAMS, "cases", [name])
    shutil.rmtree(output := LAYOUT.output("precision", name), ignore_errors=True)
    seconds, peak = usage.of_module("pipeline.stages.precision", "--planned", name, cwd=PARAMS.parent)
    record = read_json(output / "precision.json")
    print(f"{name}: {seconds:.0f} s, {peak / 1e9:.2f} GB, {record['low_precision_share']:.1%} low, {record['repair']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
