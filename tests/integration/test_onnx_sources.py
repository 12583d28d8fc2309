import numpy as np
import onnx
import pytest
from support import DATA, GOOD, dense, graph, normal

from pipeline.errors import PipelineError
from pipeline.graph import files

X = normal(6, 8)


@pytest.mark.engine_or_graph
def test_a_function_may_return_the_model(project):
    project.write("models/m.onnx", dense())
    project.write("models/net.py", "import onnx\ndef build(path): return onnx.load(path)")
    project.single("onnx", "models/net.py:build", {"x": X}, args={"path": "models/m.onnx"})
    project.expect({"x": X}, y=np.tanh(X @ normal(8, 4)))


@pytest.mark.engine_or_graph
def test_a_paddle_export_gives_paddles_outputs(project):
    stored = np.load(DATA / "paddle.npz")
    model = onnx.load(DATA / "paddle.onnx")
    project.single("onnx", model, {"image": stored["image"]})
    project.expect({"image": stored["image"]}, **{model.graph.output[0].name: stored["scores"]})
    assert project.manifest().inputs[0].shape == ("batch", 3, 6, 6)


@pytest.mark.parametrize("opset", [6, 7, 9, 11])
@pytest.mark.engine_or_graph
def test_an_old_opset_with_weights_listed_as_inputs(project, opset):
    text = "(float[N, 8] x, float[8, 4] w) => (float[N, 4] y) { h = MatMul(x, w) y = Softmax(h) }"
    model = graph(text, opset, w=normal(8, 4))
    model.ir_version = 3
    project.single("onnx", model, {"x": X}, dims={"batch": {"max": 3}})
    odds = np.exp(X[:3] @ normal(8, 4))
    project.expect({"x": X[:3]}, y=odds / odds.sum(1, keepdims=True))
    assert project.manifest().dims["N"].max == 3


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.engine_or_graph
def test_a_quantized_model_keeps_its_scales(project, precision):
    text = """(float[batch, 32] x) => (float[batch, 16] y) {
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
        wq = QuantizeLinear(w, step, zero) wd = DequantizeLinear(wq, step, zero) y = MatMul(d, wd) }"""
    x, w = (np.round(a * 4) / 4 + 0.06 for a in (normal(4, 32), normal(32, 16)))
    model = graph(text, w=w, step=np.float32(0.25), zero=np.int8(0))
    project.single("onnx", model, {"x": x}, engine={"precision": precision})
    project.expect({"x": x}, y=(x - 0.06) @ (w - 0.06))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.engine_or_graph
def test_a_large_model_keeps_its_weights_in_a_second_file(project, monkeypatch, precision):
    monkeypatch.setattr(files, "LARGE_BYTES", 10_000)  # benchmarks/large_model.py does this at full size
    x, w = normal(4, 256), normal(256, 256)
    model = graph("(float[batch, 256] x) => (float[batch, 256] y) { t = Transpose(w) y = MatMul(x, t) }", w=w)
    project.single("onnx", model, {"x": x}, engine={"precision": precision})
    project.expect({"x": x}, y=x @ w.T)
    assert (project.root / "artifacts/precision/e/model.onnx.data").stat().st_size > 100_000


@pytest.mark.engine_or_graph
def test_external_weights_may_be_a_link_into_a_cache(project, tmp_path):
    path = project.root / "models/m.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    path.with_name("w.bin").rename(tmp_path / "cached")
    path.with_name("w.bin").symlink_to(tmp_path / "cached")
    project.single("onnx", "models/m.onnx", {"x": X})
    project.expect({"x": X}, y=np.tanh(X @ normal(8, 4)))


@pytest.mark.engine_or_graph
def test_bool_integer_and_scalar_inputs(project):
    text = """(bool[batch, 4] keep, int32[batch, 4] small, int64[batch, 4] big, uint8[batch, 4] byte, float gain)
        => (float[batch, 4] y, int64[batch, 4] next, bool[batch, 4] drop) {
        a = Cast<to=1>(small) b = Cast<to=1>(byte) chosen = Where(keep, a, b) y = Mul(chosen, gain)
        next = Add(big, one) drop = Not(keep) }"""
    count = np.arange(12).reshape(3, 4)
    feed = {
        "keep": count % 3 == 0,
        "small": -count.astype(np.int32),
        "big": count + 2**40,
        "byte": (count * 20).astype(np.uint8),
        "gain": np.float32(1.5),
    }
    project.single("onnx", graph(text, one=np.int64(1)), feed)
    y = np.where(feed["keep"], feed["small"], feed["byte"]) * 1.5
    project.expect(feed, y=y, next=feed["big"] + 1, drop=~feed["keep"])
    assert np.array_equal(project.outputs(feed)["next"], feed["big"] + 1)


DOUBLES = "(double[batch, 8] x) => (double[batch, 8] y) { moved = Add(x, shift) y = Sub(moved, back) }"


@pytest.mark.engine_or_graph
def test_float64_is_narrowed_and_reported(project):
    x = X.astype(np.float64)
    project.single("onnx", graph(DOUBLES, shift=np.float64(3), back=np.float64(1)), {"x": x})
    entry = project.expect({"x": x}, y=x + 2)
    assert "narrowed to float32" in entry["warnings"][0]
    assert (project.manifest().inputs[0].dtype, project.manifest().inputs[0].source_dtype) == ("float32", "float64")


def test_narrowing_that_loses_the_result_fails_at_simplify(project):
    project.single("onnx", graph(DOUBLES, shift=np.float64(1), back=np.float64(1e9)), {"x": X.astype(float) + 1e9})
    entry = project.entry()
    assert (entry["status"], entry["first_difference"]) == ("failed", "simplify")
    assert entry["error_by_stage"]["export"] == 0


EXPAND = "(float[batch, 1] x, int64[2] size) => (float[batch, ?, ?] y) { %s y = Expand(u, shape) }" % (  # noqa: UP031
    "u = Unsqueeze(x, last) shape = Concat<axis=0>(one, size)"
)


@pytest.mark.parametrize(
    ("given", "size", "least", "most"),
    [({}, [3, 4], (2, 3), (5, 4)), ({"values": {"min": [1, 1], "max": [9, 9]}}, [9, 7], (1, 1), (9, 9))],
)
@pytest.mark.engine_or_graph
def test_values_that_set_a_shape_take_their_range_from_the_data_unless_given(project, given, size, least, most):
    for index, values in enumerate([[2, 4], [5, 3]]):
        project.write(f"data/{index}.npz", {"x": normal(2, 1, seed=index), "size": np.int64(values)})
    model = graph(EXPAND, last=np.int64([2]), one=np.int64([1]))
    project.single("onnx", model, data="data", inputs={"size": given})
    x = normal(2, 1)
    project.expect({"x": x, "size": np.int64(size)}, y=np.broadcast_to(x[..., None], [2, *size]))
    bounds = project.manifest().profiles[-1].values["size"]
    assert (bounds.min, bounds.max) == (least, most)


@pytest.mark.engine_or_graph
def test_outputs_can_be_dropped_along_with_their_unsupported_nodes(project):
    text = "(float[batch, 3, 3] x) => (float[batch] volume, float[batch, 3, 3] y) { volume = Det(x) y = Neg(x) }"
    x = normal(2, 3, 3)
    project.single("onnx", graph(text), {"x": x}, outputs=["y"])
    project.expect({"x": x}, y=-x)


@pytest.mark.engine_or_graph
def test_a_fixed_batch_cuts_the_data(project):
    model = graph("(float[4, 8] x) => (float[4, 4] y) { y = MatMul(x, w) }", w=normal(8, 4))
    project.single("onnx", model, {"x": normal(10, 8)})
    assert project.expect({"x": X[:4]}, y=X[:4] @ normal(8, 4))["samples"] == 10


@pytest.mark.engine_or_graph
def test_inputs_can_make_a_fixed_axis_dynamic(project):
    model = graph("(float[1, 8] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=normal(8, 4))
    project.single("onnx", model, {"x": X}, inputs={"x": {"shape": ["batch", 8]}})
    project.expect({"x": X}, y=X @ normal(8, 4))


@pytest.mark.engine_or_graph
def test_an_input_that_the_model_ignores_is_still_taken(project):
    model = graph("(float[batch, 8] x, float[batch, 8] spare) => (float[batch, 8] y) { y = Neg(x) }")
    project.single("onnx", model, {"x": X, "spare": X})
    project.expect({"x": X, "spare": X}, y=-X)


@pytest.mark.engine_or_graph
def test_with_no_data_the_inputs_are_random_and_the_report_says_so(project):
    project.single("onnx", dense())
    entry = project.entry()
    assert (entry["status"], entry["random_inputs"]) == (GOOD, True)
    assert "random" in entry["warnings"][0]


@pytest.mark.engine_or_graph
def test_with_no_data_an_axis_needs_its_sizes(project):
    model = graph("(float[batch, width] x) => (float[batch, width] y) { y = Neg(x) }")
    project.single("onnx", model)
    with pytest.raises(PipelineError, match=r"dims\.width: with no `data`"):
        project.update()
    project.single("onnx", model, dims={"width": {"min": 2, "max": 8}})
    project.expect({"x": X}, y=-X)


@pytest.mark.parametrize(
    ("content", "message"), [("junk", "not a whole ONNX model"), ("version https://git-lfs", "git lfs pull")]
)
def test_a_file_that_is_no_model_is_refused(project, content, message):
    project.write("models/m.onnx", content)
    project.single("onnx", "models/m.onnx")
    with pytest.raises(PipelineError, match=rf"params.yaml:\d+: models.m.source: .*{message}"):
        project.update()
