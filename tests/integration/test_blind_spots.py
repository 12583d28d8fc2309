"""Wrong engines whose error is small against their outputs' size, and honest ones that look wrong."""

import numpy as np
import pytest
from support import GOOD, dense, graph, normal

from pipeline.errors import EngineError, PipelineError
from pipeline.runtime import Engine

pytestmark = pytest.mark.engine_or_graph
CENTRE = np.float32([8000])  # fp16 has steps of 4 here
X = normal(256, 16)


def constant_score():
    text = """(float[batch, 16] x, float[batch, 1] raw) => (float[batch, 65] y) {
        near = Sub(raw, centre) score = Sigmoid(near) points = Gemm(x, w, b) y = Concat<axis=1>(points, score) }"""
    raw = CENTRE + np.clip(normal(256, 1), -1.9, 1.9)
    return graph(text, centre=CENTRE, w=normal(16, 64) * 10, b=np.full(64, 200, "f")), {"x": X, "raw": raw}


def lost_class():
    text = """(float[batch, 16] x, float[batch, 1] raw) => (float[batch, 1000] y) {
        near = Sub(raw, centre) extra = MatMul(near, v) base = Gemm(x, w, b) y = Add(base, extra) }"""
    w, b, v = normal(16, 1000) / 4, np.full(1000, -10, "f"), np.zeros((1, 1000), "f")
    w[:, 3], b[3], v[0, 3] = 0, -8, 2.4
    raw = CENTRE + np.float32(1.9) * (np.arange(256) % 12 == 0)[:, None]
    labels = (X @ w + b + (raw - CENTRE) @ v).argmax(1)
    return graph(text, centre=CENTRE, w=w, b=b, v=v), {"x": X, "raw": raw, "labels": labels}


def underflow():
    text = "(float[batch, 16] x) => (float[batch, 2] y) { log = Gemm(x, w, b) y = Exp(log) }"
    return graph(text, w=normal(16, 2) / 16, b=np.float32([-19, -19])), {"x": X}


@pytest.mark.parametrize("case", [constant_score, lost_class, underflow])
def test_it_fails_in_plain_fp16_and_is_repaired_by_default(project, case):
    project.single("onnx", *case(), {"precision": "fp16", "repair": False})
    assert project.entry()["status"] == "failed"
    project.single("onnx", *case(), {"precision": "fp16", "search": {"min_share": 0}})
    entry = project.entry()
    assert entry["status"] == GOOD and entry["fp32_nodes"], entry["reason"]
    assert entry["accuracy"] == entry["source_accuracy"]


def test_near_ties_that_flip_are_no_failure(project):
    text = """(float[batch, 16] x) => (float[batch, 10] y, int64[batch] best) {
        wide = MatMul(x, w) h = Relu(wide) logits = MatMul(h, v)
        y = Softmax(logits) best = ArgMax<axis=1, keepdims=0>(logits) }"""
    x, w, v = normal(4000, 16), normal(16, 128) / 3, normal(128, 10) / 8
    want = (np.maximum(x @ w, 0) @ v).argmax(1)
    engine = {"precision": "fp16", "repair": False, "dims": {"batch": {"opt": 500, "max": 4000}}}
    project.single("onnx", graph(text, w=w, v=v), {"x": x, "labels": want}, engine)
    entry = project.entry()
    assert entry["status"] == GOOD, entry["reason"]
    assert entry["accuracy"] < 1, "some did flip"


def test_a_reference_that_is_all_zero_is_said_to_prove_nothing(project):
    project.single("onnx", dense(np.zeros((8, 4), "f")), {"x": normal(4, 8)})
    assert "'y' is all zero on every sample, so this proves nothing" in project.entry()["reason"]


def test_min_accuracy_fails_a_faithful_engine_of_a_poor_model(project):
    x = normal(64, 8)
    labels = (x @ normal(8, 4)).argmax(1)
    for given, status in ((labels, GOOD), ((labels + 1) % 4, "failed")):
        project.single("onnx", dense(), {"x": x, "labels": given}, {"validate": {"min_accuracy": 0.9}})
        assert (entry := project.entry())["status"] == status
    assert "below min_accuracy 0.9" in entry["reason"] and "Check the weights" in entry["reason"]


def test_an_output_shape_that_tensorrt_misreads_fails_with_no_gpu_too(project, monkeypatch):
    """Every fault that is known is refused earlier, so this one is made unknown."""
    monkeypatch.setattr("pipeline.graph.known_issues.find", lambda model: [])
    text = """(float[batch, 1, 5, 5] x) => (float[batch, 1, 3, 3] y) {
        y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x) }"""
    project.single("onnx", graph(text, opset=22), {"x": normal(4, 1, 5, 5)}, skip_rewrites="ceil-mode")
    entry = project.entry()
    assert (entry["status"], entry["first_difference"]) == ("failed", "engine") and "shape" in entry["reason"]


def test_a_comparison_that_cannot_judge_the_reference_is_not_blamed_on_the_export(project):
    model = graph("(float[batch, 20, 6] x) => (float[batch, 20, 6] y) { y = Neg(x) }")
    project.single("onnx", model, {"x": normal(2, 20, 6)}, {"validate": {"compare": "pipeline.checks.boxes:match"}})
    with pytest.raises(PipelineError, match=r"layout.*y \[\d, 20, 6\], which is not the layout yolov8"):
        project.update()
    project.write("check.py", "def compare(outputs, reference): return 1.0")
    project.single("onnx", model, {"x": normal(2, 20, 6)}, {"validate": {"compare": "check.py:compare"}})
    entry = project.entry()
    assert entry["first_difference"] == "reference" and "Correct `validate.compare`" in entry["reason"]


def test_the_verdict_travels_with_the_validated_folder(project, run):
    folder = project.root / "artifacts/validate/e"
    for limit, status in ((1e-9, "failed"), (0.02, GOOD)):
        engine = {"precision": "fp16", "repair": False, "validate": {"max_error": limit}}
        project.single("onnx", dense(), {"x": normal(4, 8)}, engine)
        project.update()
        assert (folder / "model.engine").read_bytes() == (project.engine_folder() / "model.engine").read_bytes()
        assert run("inspect", folder, "--json")["verdict"]["status"] == status
        if status != "passed":
            with pytest.raises(EngineError, match=f"is {status}, and `require_passed`"):
                Engine.load(folder, require_passed=True)
        if status == "passed":
            Engine.load(folder, require_passed=True).close()
        else:
            with pytest.raises(EngineError, match="has failed validation" if status == "failed" else "needs an NVIDIA"):
                Engine.load(folder)
    with pytest.raises(EngineError, match="carries no verdict"):
        Engine.load(project.engine_folder(), require_passed=True)
