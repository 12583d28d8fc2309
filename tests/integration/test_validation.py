"""Validation must be able to fail. With a GPU these judge real engines, and without one their graphs."""

import numpy as np
import onnx
import onnx_ir
import pytest
from support import GOOD, HAS_GPU, dense, graph, normal

from pipeline.errors import PipelineError
from pipeline.graph import simplify
from pipeline.stages import runner

X = normal(40, 8)


def damage(project, name, change):
    """Change a weight of the graph that TensorRT is given, then build and judge as DVC would."""
    project.update("precision")
    path = project.root / "artifacts/precision/e/model.onnx"
    model = onnx.load(path)
    weight = next(tensor for tensor in model.graph.initializer if tensor.name.startswith(name))
    weight.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(weight)), weight.name))
    onnx.save(model, path)
    return judge_again(project, "cases", "build")


def judge_again(project, *stages):
    for stage in (*stages, "validate", "benchmark"):
        runner.run_planned(project.params, stage, "e")
    runner.run_planned(project.params, "report", "all")
    return project.metrics["engines"]["e"]


@pytest.mark.engine_or_graph
def test_a_good_engine_is_checked_across_its_range(project):
    project.single("onnx", dense(), {"x": X}, dims={"batch": {"min": 2, "opt": [4, 16], "max": 64}})
    entry = project.entry()
    assert (entry["status"], entry["checked_on"]) == (GOOD, "gpu" if HAS_GPU else "cpu")
    assert [shape["batch"] for shape in entry["shapes"]] == [2, 4, 16, 64, 33, 40]
    assert entry["batch_independent"] is True
    assert ("timings" in entry) == HAS_GPU


@pytest.mark.engine_or_graph
def test_a_damaged_weight_fails_the_engine_and_the_gate(project):
    project.single("onnx", dense(), {"x": X})
    entry = damage(project, "w", lambda w: w * np.float32(1.05))
    assert (entry["status"], entry["first_difference"]) == ("failed", "precision")
    assert entry["error"] > entry["max_error"]
    assert "1 of 1 engines do not pass" in project.stage("gate", "--planned", ok=False)
    assert project.entry()["status"] == GOOD, "an altered output is noticed, and made again"


def test_a_damaged_engine_file_fails(project):
    project.single("onnx", dense(), {"x": X})
    project.update()
    file = project.engine_folder() / "model.engine"
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    entry = judge_again(project)
    assert (entry["status"], entry["first_difference"]) == ("failed", "engine")


@pytest.mark.engine_or_graph
def test_a_result_that_depends_on_its_batch_fails(project):
    model = graph("(float[batch, 8] x) => (float[batch, 8] y) { mean = ReduceMean<axes=[0]>(x) y = Sub(x, mean) }")
    project.single("onnx", model, {"x": X})
    entry = project.entry()
    assert (entry["status"], entry["batch_independent"]) == ("failed", False)
    assert "depends on the others in its batch" in entry["reason"]
    project.single("onnx", model, {"x": X}, inputs={"x": {"shape": ["points", 8]}})
    assert project.entry()["status"] == GOOD


DETECTOR = """(float[batch, 8, 8400] x) => (float[batch, 84, 8400] y) {
    raw = MatMul(head, x) shifted = Add(raw, bias) unit = Sigmoid(shifted) y = Mul(unit, gain) }"""


def detector(project, **validate):
    is_box = (np.arange(84) < 4)[:, None]
    bias, gain = np.float32(np.where(is_box, 0, -9)), np.float32(np.where(is_box, 640, 1))
    model = graph(DETECTOR, head=normal(84, 8) / 2, bias=bias, gain=gain)
    project.single("onnx", model, {"x": normal(2, 8, 8400)}, engine={"precision": "fp16", "validate": validate})


@pytest.mark.parametrize("validate", [{}, {"compare": "pipeline.checks.boxes:match"}], ids=["default", "boxes"])
@pytest.mark.engine_or_graph
def test_an_honest_fp16_detector_passes_and_one_with_zeroed_scores_fails(project, validate):
    detector(project, **validate)
    assert project.entry()["status"] == GOOD
    entry = damage(project, "gain", lambda gain: gain * (gain > 1))
    assert entry["status"] == "failed"
    assert ("boxes:match gives 1" if validate else "small channels") in entry["reason"]


@pytest.mark.engine_or_graph
def test_min_cosine_is_enforced(project):
    project.single("onnx", dense(), {"x": X}, engine={"validate": {"max_error": 5, "min_cosine": 0.99}})
    assert project.entry()["status"] == GOOD
    assert "below min_cosine 0.99" in damage(project, "w", np.abs)["reason"]


@pytest.mark.parametrize(
    ("body", "status", "text"),
    [
        ("return abs(outputs['y'] - reference['y']).max() * factor", GOOD, ""),
        ("return True", GOOD, ""),
        ("return 0.25 * factor", "failed", "gives 0.5, above max_error"),
        ("return False", "failed", "rejects"),
        ("return float('nan')", "failed", "rejects"),
        ("assert factor == 1, 'not one'", "failed", "not one"),
        ("pass", "failed", "nothing was compared"),
    ],
)
@pytest.mark.engine_or_graph
def test_a_users_function_replaces_the_error_check(project, body, status, text):
    project.write("checks.py", f"def compare(outputs, reference, factor):\n    {body}")
    validate = {"compare": "checks.py:compare", "compare_args": {"factor": 2}, "max_error": 0.1}
    project.single("onnx", dense(), {"x": X}, engine={"validate": validate})
    entry = project.entry()
    assert (entry["status"], text in entry["reason"]) == (status, True)


def test_nan_fails_whatever_the_users_function_says(project):
    project.write("checks.py", "def compare(outputs, reference): return True")
    model = graph("(float[batch, 8] x) => (float[batch, 4] y) { y = MatMul(x, w) }", w=normal(8, 4))
    project.single("onnx", model, {"x": X}, engine={"validate": {"compare": "checks.py:compare"}})
    assert "holds NaN" in damage(project, "w", lambda w: w * np.float32("nan"))["reason"]


@pytest.mark.parametrize(
    ("body", "weakness"),
    [
        ("y = Mul(x, zero)", "all zero"),
        ("z = Mul(x, zero) y = Add(z, row)", "constant"),
        ("y = Slice(x, one, one, one)", "empty"),
    ],
)
def test_a_reference_that_proves_little_is_warned_of(project, body, weakness, capsys):
    weights = {"zero": np.float32(0), "row": normal(8), "one": np.int64([1])}
    project.single("onnx", graph(f"(float[batch, 8] x) => (float[batch, n] y) {{ {body} }}", **weights), {"x": X})
    project.update("reference")
    assert f"'y' is {weakness} on every sample" in capsys.readouterr().err


def test_nan_in_the_reference_stops_the_run(project):
    project.single("onnx", graph("(float[batch, 8] x) => (float[batch, 8] y) { y = Sqrt(x) }"), {"x": X})
    with pytest.raises(PipelineError, match="source model's 'y' holds NaN"):
        project.update()


@pytest.mark.engine_or_graph
def test_a_graph_that_onnxsim_gets_wrong_is_built_as_exported(project, monkeypatch):
    wrong = onnx_ir.from_proto(dense(normal(8, 4, seed=1)))
    monkeypatch.setattr(simplify, "simplified", lambda model: wrong)
    project.single("onnx", dense(), {"x": X})
    entry = project.expect({"x": X[:4]}, y=np.tanh(X[:4] @ normal(8, 4)))
    assert "built as exported" in entry["warnings"][0]


def test_require_gpu_lets_only_passed_engines_through(project):
    project.single("onnx", dense(), {"x": X})
    project.params.write_text(project.params.read_text() + "gate: {require_gpu: true}\n")
    project.update()
    assert ("1 passed" if HAS_GPU else "e: unverified") in project.stage("gate", ok=HAS_GPU)
