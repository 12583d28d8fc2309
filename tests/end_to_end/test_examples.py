"""Build each example with its pretrained weights."""

import shutil

import numpy as np
import pytest
from support import GOOD, HAS_GPU, REPOSITORY, Project, shell

from pipeline.runtime import EngineError, tf_runner

pytestmark = pytest.mark.slow
EXAMPLES = sorted(path.parent.name for path in REPOSITORY.glob("examples/*/params.yaml"))
OWN_TESTS = ("embedding", "generation", "paths", "plugin", "t5", "tf-trt", "whisper", "yolo")


def copy(name, folder):
    ignored = shutil.ignore_patterns("artifacts", "stages", "reports", "dvc.lock", "cache", "tmp")
    shutil.copytree(REPOSITORY / "models", folder / "models")
    (folder / ".venv-tf-trt").symlink_to(REPOSITORY / ".venv-tf-trt")
    project = Project(shutil.copytree(REPOSITORY / "examples" / name, folder / "examples" / name, ignore=ignored))
    shell("git", "init", "-q", cwd=project.root)
    return project


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in OWN_TESTS])
@pytest.mark.engine_or_graph
def test_an_example_builds_within_its_tolerances(name, tmp_path):
    project = copy(name, tmp_path)
    if name == "keras-application":
        # Keras fetches its weights from a bucket of its own, which test machines may not reach.
        project.params.write_text(project.params.read_text().replace("weights: imagenet", "weights: null"))
    project.repro()
    (entry,) = project.metrics["engines"].values()
    assert (entry["status"], entry["warnings"]) == (GOOD, [])
    assert entry["precision"] == "fp32" or entry["low_precision_nodes"] > 4 * len(entry["fp32_nodes"])


@pytest.mark.engine_or_graph
def test_t5_fails_in_plain_fp16_and_passes_repaired_with_most_of_its_arithmetic_in_fp16(tmp_path):
    project = copy("t5", tmp_path)
    with project.params.open("a") as params:
        params.write("  plain: {model: t5-encoder, precision: fp16, repair: false}\n")
    assert "1 of 2 engines do not pass" in project.repro(ok=False)
    repaired, plain = project.metrics["engines"].values()
    assert (plain["status"], plain["low_precision_share"], plain["first_difference"]) == ("failed", 1, "precision")
    assert repaired["status"] == GOOD and repaired["low_precision_share"] >= 0.8


@pytest.mark.engine_or_graph
def test_three_paths_of_one_model_stand_in_one_report(tmp_path):
    project = copy("paths", tmp_path)
    project.repro()
    statuses = {entry.get("path"): entry["status"] for entry in project.metrics["engines"].values()}
    assert statuses == {"onnx": GOOD, "network": GOOD, **({"torch-tensorrt": GOOD} if HAS_GPU else {None: "skipped"})}


@pytest.mark.skipif(HAS_GPU, reason="follows the conversion that needs no GPU")
@pytest.mark.engine_or_graph
def test_tf_trt_makes_a_real_engine_op_and_fails_on_none(tmp_path, monkeypatch):
    project = copy("tf-trt", tmp_path)
    project.repro()
    entry, manifest = project.metrics["engines"]["digits-tf-trt"], project.manifest("digits-tf-trt")
    folder = project.engine_folder("digits-tf-trt")
    assert (entry["status"], entry["tensorrt_segments"], entry["toolchain"]["tensorflow"]) == (GOOD, 2, "2.14.1")
    assert b"TRTEngineOp" in (folder / manifest.file).read_bytes()

    monkeypatch.chdir(project.root)
    example = np.zeros((2, 8, 8, 1), np.float32)
    with pytest.raises(EngineError, match="sees no GPU 0, so no TensorRT would run"):
        tf_runner.TfRunner(folder, b"", manifest, 0)

    project.write(
        "models/net.py", "import tensorflow as tf\ndef build(): return tf.function(lambda x: tf.math.digamma(x))"
    )
    engine = {"path": "tf-trt", "python": "../../.venv-tf-trt"}
    project.single("tensorflow", "models/net.py:build", {"x": example + 1}, engine)
    assert "made no TRTEngineOp" in project.repro(ok=False)
