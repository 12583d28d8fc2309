"""The other routes to an engine: the layer API, Torch-TensorRT and TF-TRT."""

import sys

import numpy as np
import pytest
from support import GOOD, HAS_GPU, assert_close, dense, normal

from pipeline.errors import PipelineError

X = normal(6, 8)
LAYERS = """
def fill(network, inputs, weights, trt):
    w = network.add_constant(weights["w"].shape, weights["w"]).get_output(0)
    product = network.add_matrix_multiply(inputs["x"], trt.MatrixOperation.NONE, w, trt.MatrixOperation.NONE)
    y = network.add_activation(product.get_output(0), trt.ActivationType.TANH)
    return {"y": y.get_output(0)}
"""


def layers(project, text=LAYERS, **engine):
    project.write("models/layers.py", text)
    project.single("onnx", dense(), {"x": X}, {"path": "network", "network": "models/layers.py:fill", **engine})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.engine_or_graph
def test_a_network_engine_needs_no_export_and_follows_its_function(project, precision):
    layers(project, precision=precision)
    entry, manifest = project.entry(), project.manifest()
    assert (entry["status"], entry["path"], entry["checked_on"]) == (GOOD, "network", "gpu" if HAS_GPU else None)
    assert [str(t) for t in (*manifest.inputs, *manifest.outputs)] == ["x float32[batch, 8]", "y float32[batch, 4]"]
    assert not list(project.root.glob("artifacts/[ep]*/*/model.onnx"))
    if HAS_GPU:
        assert_close(project.outputs({"x": X})["y"], np.tanh(X @ normal(8, 4)))
    project.write("models/layers.py", LAYERS.replace("TANH", "RELU"))
    assert project.update() == {"build@e", "validate@e", "benchmark@e"}
    assert project.manifest().hashes["engine"] != manifest.hashes["engine"]
    assert project.entry()["status"] == ("failed" if HAS_GPU else "unverified")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"y":', '{"z":', r"returned the keys \['z'\]. Return a dict with a tensor for each of \['y'\]"),
        ("y.get_output(0)}", "y}", r"returned a IActivationLayer for 'y'.*get_output"),
        ('weights["w"].shape', "(4, 8)", r"do not fit together|refuses a layer"),
        ('inputs["x"]', 'inputs["image"]', r"(?s)KeyError: 'image'.*layers.py:4"),
    ],
)
def test_a_wrong_network_function_is_explained(project, old, new, message):
    layers(project, LAYERS.replace(old, new))
    with pytest.raises(PipelineError, match=message):
        project.update()


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"path": "network"}, r"path: name the function"),
        ({"network": "a.py:f"}, r"network: this needs `path: network`"),
        ({"path": "torch_tensorrt"}, r"takes torch models, and this one is onnx"),
        ({"path": "TF-TRT"}, r"takes tensorflow models"),
        ({"path": "network", "network": "a.py:f", "precision": "int8"}, r"Only `path: onnx` builds int8"),
        ({"path": "network", "network": "a.py:f", "build": {"tune": True}}, r"build.tune: `path: network` cannot"),
        ({"path": "network", "network": "a.py:f", "preprocess": {"scale": 1}}, r"preprocess: `path: network` cannot"),
    ],
)
def test_what_a_path_cannot_do_is_refused_with_its_line(project, engine, message):
    project.single("onnx", dense(), {"x": X}, engine)
    with pytest.raises(PipelineError, match=rf"params.yaml:\d+: engines.e.*{message}"):
        project.update()


NET = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(8, 16, bias=False), torch.nn.Linear(16, 4)
    def forward(self, x, shift):
        y = self.last(torch.special.i0e(self.first(x))) + shift
        return {"y": y, "z": torch.special.i0e(y)}
def build(): return Net()
"""


def with_fallback(project, **engine):
    """Neither TensorRT nor ONNX has i0e. The layer before it has no bias, for the fault in docs/support.md."""
    project.write("models/net.py", NET)
    feed = {"shift": normal(6, 4), "x": X}
    project.single("torch", "models/net.py:build", feed, {"path": "torch-tensorrt", **engine})
    return feed


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_torch_tensorrt_needs_a_gpu_or_is_skipped_and_its_model_is_not_exported(project):
    with_fallback(project)
    with pytest.raises(PipelineError, match="Torch-TensorRT compiles only on a GPU"):
        project.update()
    with_fallback(project, optional=True)
    assert (project.entry()["status"], "only on a GPU" in project.entry()["reason"]) == ("skipped", True)
    assert (project.root / "artifacts/export/m/skipped.json").exists()


def test_tf_trt_says_why_an_environment_has_none(project):
    pytest.importorskip("tensorflow")
    project.write("models/net.py", "import tensorflow as tf\ndef build(): return tf.function(lambda x: x * 2)")
    for python, reason in ((sys.executable, "TF-TRT was dropped in 2.18"), ("nowhere", "no Python environment")):
        project.single("tensorflow", "models/net.py:build", {"x": X}, {"path": "tf-trt", "python": python})
        with pytest.raises(PipelineError, match=rf"{reason}.*`path: onnx`"):
            project.update()
