"""The Triton model repository, read with Triton's own protobuf schema."""

import dataclasses
import functools
import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from support import GOOD, HAS_GPU, dense, graph, normal

from pipeline.errors import PipelineError
from pipeline.project.layout import Layout
from pipeline.report import triton
from pipeline.runtime.manifest import Manifest

X = normal(8, 8)
ALLOWED = {"package": {"allow_unverified": True}}


@functools.cache
def schema():
    """By its path, as the package around it imports a gRPC client."""
    path = Path(pytest.importorskip("tritonclient").__file__).parent / "grpc/model_config_pb2.py"
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def parsed(text):
    return text_format.Parse(text, schema().ModelConfig())


def tensors(config):
    return [(t.name, schema().DataType.Name(t.data_type), list(t.dims)) for t in (*config.input, *config.output)]


def package(project):
    project.update("package")
    folder = project.root / "artifacts/package"
    return folder, json.loads((folder / "package.json").read_text())


@pytest.mark.engine_or_graph
def test_an_rtx_engine_is_served_by_the_python_backend_with_batching(project):
    project.single("onnx", dense(), {"x": X}, {"backend": "rtx"}, ALLOWED, dims={"batch": {"opt": [1, 4]}})
    folder, record = package(project)
    assert record["models"] == {"m": {"engine": "e", "status": GOOD, "backend": "python"}}
    config = parsed((folder / "m/config.pbtxt").read_text())
    assert (config.backend, config.max_batch_size, config.dynamic_batching.preferred_batch_size) == ("python", 8, [4])
    assert tensors(config) == [("x", "TYPE_FP32", [8]), ("y", "TYPE_FP32", [4])]
    assert Manifest.load(folder / "m/1/engine") == Manifest.load(project.root / "artifacts/validate/e")
    assert "class TritonPythonModel" in (folder / "m/1/model.py").read_text()


def test_samples_that_are_not_known_to_be_independent_are_never_joined(project):
    model = graph("(float[rows, 8] x) => (float[rows, 8] y) { y = Softmax<axis=0>(x) }")
    project.single(
        "onnx", model, {"x": X}, top=ALLOWED, inputs={"x": {"shape": ["rows", 8]}}, dims={"rows": {"min": 1}}
    )
    config = parsed((package(project)[0] / "m/config.pbtxt").read_text())
    assert (config.max_batch_size, config.HasField("dynamic_batching"), config.input[0].dims) == (0, False, [-1, 8])


def test_it_says_what_it_leaves_out_and_sets_an_outdated_package_aside(project, capsys):
    project.write("models/m.onnx", dense())
    model, engines = {"framework": "onnx", "source": "models/m.onnx"}, {"a": {"model": "m"}, "b": {"model": "m"}}
    project.configure(models={"m": model}, engines=engines, **ALLOWED)
    folder, record = package(project)
    assert record["models"] == {} and "Left out m: it has several engines. Name one" in capsys.readouterr().out
    project.configure(models={"m": {**model, "deploy": "b"}}, engines=engines)
    record = package(project)[1]
    assert record["models"]["m"]["engine"] == "b" if HAS_GPU else "b is unverified" in record["left_out"]["m"]

    project.write("models/strict.py", "def compare(outputs, reference): return False")
    engines["a"]["validate"] = {"compare": "models/strict.py:compare"}
    project.configure(models={"m": {**model, "deploy": "b"}}, engines=engines, **ALLOWED)
    with pytest.raises(PipelineError, match="1 of 2 engines do not pass"):
        package(project)
    assert not folder.exists() and (folder.with_name("package.stale") / "package.json").exists()
    project.configure(models={"m": {**model, "deploy": ["a", "b"]}}, engines=engines)
    with pytest.raises(PipelineError, match=r"models.m.deploy: 'a' and 'b' are for the same target"):
        package(project)


def test_an_engine_that_was_swapped_after_validation_is_not_packaged(project):
    project.single("onnx", dense(2 * normal(8, 4)), {"x": X}, top=ALLOWED)
    project.update("build")
    other = shutil.copytree(project.engine_folder(), project.root / "other")
    project.single("onnx", dense(), {"x": X}, top=ALLOWED)
    project.update("gate")
    for name, message in (("model.engine", "does not match the hash"), ("manifest.json", "not the engine that was")):
        shutil.copy(other / name, Layout.of(project.params).output("validate", "e"))
        assert message in project.stage("package", "--planned", ok=False)


def test_a_tensorrt_engine_goes_to_the_tensorrt_backend_with_its_profiles(project, tmp_path):
    """Only the manifest's word differs, as no TensorRT but RTX can be installed everywhere."""
    text = "(float[batch, 8] x, int64[2] size) => (float[a, b] y) { y = Reshape(x, size) }"
    project.single("onnx", graph(text), {"x": X[:2], "size": np.int64([4, 4])}, dims={"batch": 2})
    project.update("build")
    dataclasses.replace(project.manifest(), backend="tensorrt").save(project.engine_folder())
    assert triton.write(project.engine_folder(), "batch", tmp_path / "m") == "tensorrt"
    assert (tmp_path / "m/1/model.plan").read_bytes() == (project.engine_folder() / "model.engine").read_bytes()
    config = parsed((tmp_path / "m/config.pbtxt").read_text())
    assert (config.backend, config.max_batch_size) == ("tensorrt", 0)
    assert [(t.name, t.dims, t.is_shape_tensor) for t in config.input] == [("x", [2, 8], False), ("size", [2], True)]
    assert config.instance_group[0].profile == [str(n) for n in range(len(project.manifest().profiles))]


def test_work_on_another_engine_leaves_the_package_in_place(project):
    def configure(deployed=None, other=None):
        model = {"framework": "onnx", "source": "models/m.onnx", "deploy": "a"}
        engines = {"a": {"model": "m", **(deployed or {})}, "b": {"model": "m", **(other or {})}}
        project.configure(models={"m": model}, engines=engines, **ALLOWED)

    project.write("models/m.onnx", dense())
    configure()
    folder, record = package(project)
    configure(other={"precision": "fp16", "repair": False, "validate": {"max_error": 1e-9}})
    for _ in range(2):
        with pytest.raises(PipelineError, match="1 of 2 engines do not pass"):
            package(project)
        assert json.loads((folder / "package.json").read_text()) == record
    configure(deployed={"precision": "fp16"})
    project.update("save")
    assert not folder.exists()
