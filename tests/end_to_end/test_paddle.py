"""PaddlePaddle has an environment of its own, as its pins would hold other packages back."""

import json
import sys

import numpy as np
import pytest
from support import GOOD, REPOSITORY, Project, normal, shell

pytestmark = pytest.mark.slow

NET = """
    import sys

    import paddle
    from paddle import nn
    from paddle.static import InputSpec


    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.Hardswish(), nn.AdaptiveAvgPool2D(1))
            self.head = nn.Linear(4, 5)

        def forward(self, image, shift):
            features = self.body(image).flatten(1)
            return {"scores": self.head(features) + shift, "features": features}


    def build():
        paddle.seed(1)
        return Net()


    if __name__ == "__main__":
        import numpy as np

        (net := build()).eval()
        specs = [InputSpec([None, 3, 6, 6], name="image"), InputSpec([None, 5], name="shift")]
        feed = np.load("models/data.npz")
        np.save("scores.npy", net(paddle.to_tensor(feed["image"]), paddle.to_tensor(feed["shift"]))["scores"].numpy())
        paddle.jit.save(net, sys.argv[1], specs)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    uv = [sys.executable, "-m", "uv", "--quiet"]
    shell(*uv, "venv", "--python", sys.executable, folder, cwd=folder)
    shell(*uv, "pip", "install", "--python", folder, "--editable", f"{REPOSITORY}[paddle]", cwd=folder)
    return folder / "bin/python"


def with_inference_model(project, python, **environment):
    project.write("models/data.npz", {"shift": normal(4, 5), "image": normal(4, 3, 6, 6)})
    project.write("models/net.py", NET)
    shell(python, "models/net.py", "models/saved/inference", cwd=project.root, **environment)


def validated(project, python):
    log = shell(python, "-m", "pipeline.stages.validate", cwd=project.root)
    verdict = json.loads((project.root / "artifacts/validate/e/verdict.json").read_text(encoding="utf-8"))
    assert (verdict["status"], verdict["exporter"]) == (GOOD, "paddle2onnx")
    return log


@pytest.mark.engine_or_graph
@pytest.mark.parametrize(
    ("source", "outputs", "pir"),
    [
        ("models/net.py:build", [], "1"),
        ("models/saved/inference.json", ["features", "scores"], "1"),
        ("models/saved", ["features", "scores"], "0"),
    ],
)
def test_a_layer_or_an_inference_model_gives_paddles_outputs(project, python, source, outputs, pir):
    with_inference_model(project, python, FLAGS_enable_pir_api=pir)
    project.single("paddle", source, engine={"precision": "fp16"}, data="models/data.npz", outputs=outputs)
    validated(project, python)
    scores = project.outputs(np.load(project.root / "models/data.npz"))["scores"]
    np.testing.assert_allclose(scores, np.load(project.root / "scores.npy"), atol=5e-3)
    assert "Running save" not in validated(project, python)


def test_init_reads_an_inference_model_and_new_parameters_rerun_it(tmp_path, python):
    with_inference_model(project := Project(tmp_path), python)
    shell(python, "-m", "pipeline", "init", ".", "--from", "models/saved/inference.json", cwd=tmp_path)
    assert "image: {shape: [batch, 3, 6, 6], dtype: float32}" in project.params.read_text(encoding="utf-8")
    project.single("paddle", "models/saved/inference.json")
    validated(project, python)
    project.write("models/net.py", NET.replace("seed(1)", "seed(2)"))
    shell(python, "models/net.py", "models/saved/inference", cwd=tmp_path)
    assert "Running save" in validated(project, python)
    (tmp_path / "models/saved/inference.json").write_text("{", encoding="utf-8")
    log = shell(python, "-m", "pipeline.stages.validate", cwd=tmp_path, ok=False)
    assert "paddle2onnx cannot convert inference.json" in log
    assert "Traceback" not in log
