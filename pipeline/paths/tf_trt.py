"""TF-TRT: convert the SavedModel in an interpreter of its own, as TensorFlow dropped TF-TRT in 2.18."""

from __future__ import annotations

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.console import say
from pipeline.data import batches
from pipeline.data import ranges as sizes
from pipeline.errors import BadSetting, PipelineError
from pipeline.files import read_json
from pipeline.paths import tf_trt_converter
from pipeline.paths.recipe import Recipe
from pipeline.runtime import tf_runner
from pipeline.runtime.manifest import Arrays

_LAST_LINES = 6


def write(recipe: Recipe, saved_model: Path, example: Arrays, folder: Path) -> dict[str, Any]:
    """Convert and save. Return what metrics.json says of the result."""
    say(f"{recipe.title} with TF-TRT.")
    with tempfile.TemporaryDirectory() as scratch:
        feeds = []
        for number, (_, point) in enumerate(sizes.checked_points(recipe.ranges)):
            feeds.append(str(Path(scratch, f"{number}.npz")))
            np.savez(feeds[-1], *batches.resize(example, recipe.interface, point).values())
        order = {
            "source": str(saved_model),
            "target": str(folder / tf_runner.FOLDER),
            "result": str(result := Path(scratch, "result.json")),
            "precision": recipe.precision.upper(),
            "workspace": recipe.settings.build.workspace,
            "gpu": bool(recipe.gpu),
            "feeds": feeds,
        }
        command = tf_runner.command(recipe.settings.python, tf_trt_converter.__file__)
        ran = subprocess.run(command, input=json.dumps(order), capture_output=True, text=True, check=False)
        if ran.returncode:
            tail = "".join(f"\n  {line}" for line in ran.stderr.splitlines()[-_LAST_LINES:])
            raise PipelineError(f"TF-TRT failed, with code {ran.returncode}:{tail}\nUse `path: onnx` for this model.")
        found = read_json(result)
    if "problem" in found:
        raise BadSetting(("python",), f"{found['problem']} Run `make tf-trt` for one that has, or use `path: onnx`.")
    if not found["segments"]:
        raise BadSetting(("path",), "TF-TRT made no TRTEngineOp, so TensorRT would run nothing. Use `path: onnx`.")
    recipe.describe(
        folder,
        f"{tf_runner.FOLDER}/saved_model.pb",
        found["toolchain"],
        recipe.whole_range(),
        backend="tensorrt",
        options={"python": recipe.settings.python},
    )
    late = "It was converted with no GPU, so its TensorRT engines are built when it first meets each shape."
    return {"tensorrt_segments": found["segments"], "warnings": [] if recipe.gpu else [late]}
