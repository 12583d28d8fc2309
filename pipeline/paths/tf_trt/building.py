"""Run the TF-TRT converter in its interpreter, and describe the result."""

from __future__ import annotations

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from pipeline.console import say
from pipeline.data import batches, store
from pipeline.data import ranges as sizes
from pipeline.errors import BadSetting, PipelineError
from pipeline.files import read_json
from pipeline.paths.base import BuildInputs
from pipeline.paths.build_spec import BuildSpec
from pipeline.paths.tf_trt import converter
from pipeline.results import BuildResult
from pipeline.runtime import tf_runner

_LAST_LINES = 6


def build(spec: BuildSpec, inputs: BuildInputs, folder: Path) -> BuildResult:
    saved_model, example = inputs.saved / tf_runner.FOLDER, store.load_arrays(inputs.saved / store.EXAMPLE)
    say(f"{spec.title} with TF-TRT.")
    with tempfile.TemporaryDirectory() as scratch:
        feeds = []
        for number, (_, point) in enumerate(sizes.checked_points(spec.ranges)):
            feeds.append(str(Path(scratch, f"{number}.npz")))
            np.savez(feeds[-1], *batches.resize(example, spec.interface, point).values())
        order = {
            "source": str(saved_model),
            "target": str(folder / tf_runner.FOLDER),
            "result": str(result := Path(scratch, "result.json")),
            "precision": spec.precision.upper(),
            "workspace": spec.settings.build.workspace,
            "gpu": bool(spec.gpu),
            "feeds": feeds,
        }
        command = tf_runner.command(spec.settings.python, converter.__file__)
        ran = subprocess.run(
            command, input=json.dumps(order), capture_output=True, text=True, env=tf_runner.environment(), check=False
        )
        if ran.returncode:
            tail = "".join(f"\n  {line}" for line in ran.stderr.splitlines()[-_LAST_LINES:])
            raise PipelineError(f"TF-TRT failed, with code {ran.returncode}:{tail}\nUse `path: onnx` for this model.")
        found = read_json(result)
    if "problem" in found:
        raise BadSetting(("python",), f"{found['problem']} Run `make tf-trt` for one that has, or use `path: onnx`.")
    if not found["segments"]:
        raise BadSetting(("path",), "TF-TRT made no TRTEngineOp, so TensorRT would run nothing. Use `path: onnx`.")
    spec.describe(
        folder,
        f"{tf_runner.FOLDER}/saved_model.pb",
        found["toolchain"],
        spec.whole_range(),
        options={"python": spec.settings.python},
    )
    late = "It was converted with no GPU, so its TensorRT engines are built when it first meets each shape."
    return BuildResult(tensorrt_segments=found["segments"], warnings=[] if spec.gpu else [late])
