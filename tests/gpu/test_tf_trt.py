"""TF-TRT on a GPU. It needs the environment of `make tf-trt`, or another in TRT_PIPELINE_TF_PYTHON."""

import os
import shutil

import numpy as np
import pytest
from end_to_end.test_examples import copy
from support import REPOSITORY, Project

from pipeline.runtime import Engine, EngineError, tf_runner

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not tf_runner.interpreter(str(REPOSITORY / ".venv-tf-trt")).exists(), reason="needs `make tf-trt`"
    ),
]


def test_the_example_passes_and_no_segment_runs_without_tensorrt(tmp_path, monkeypatch):
    if prepared := os.environ.get(
        "TF_TRT_PREPARED"
    ):  # the example after `dvc repro precision`, for a host with no Keras
        project = Project(shutil.copytree(prepared, tmp_path / "prepared") / "examples/tf-trt")
        monkeypatch.setenv("TRT_PIPELINE_FROZEN", "1")
    else:
        project = copy("tf-trt", tmp_path)
    entry = project.entry("digits-tf-trt")
    assert (entry["status"], entry["tensorrt_segments"] > 0) == ("passed", True), entry["reason"]
    print(entry["timings"])

    monkeypatch.chdir(project.root)
    monkeypatch.setenv("TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION", "True")
    manifest = project.manifest("digits-tf-trt")
    runner = tf_runner.TfRunner(project.engine_folder("digits-tf-trt"), b"", manifest, 0)
    assert runner.run([np.zeros((2, 8, 8, 1), np.float32)], {})[0].shape == (2, 10)
    with pytest.raises(EngineError, match="native segment"):  # no engine has a profile for this batch
        runner.run([np.zeros((manifest.dims["batch"].max + 1, 8, 8, 1), np.float32)], {})
    runner.close()

    monkeypatch.setattr(tf_runner.os, "environ", {**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(EngineError, match="sees no GPU 0"):
        Engine.load(project.engine_folder("digits-tf-trt"))
