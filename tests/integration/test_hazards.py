"""Each test stands for a kind of failure that the stock tools give with TensorRT."""

import numpy as np
import onnx
import pytest
from support import RTX, dense, graph, normal

from pipeline.errors import PipelineError

NORM = """(float[batch, 32] x) => (float[batch, 32] y) {
    square = Pow(x, two) power = ReduceMean<axes=[-1]>(square) padded = Add(power, eps)
    rms = Sqrt(padded) y = Div(x, rms) }"""


@pytest.mark.parametrize("target", [[1, -1], [1, 8]])
def test_a_built_in_batch_size_names_the_reshape_and_the_axis(project, target):
    text = "(float[batch, 2, 4] x) => (float[batch, classes] y) { flat = Reshape(x, to) y = Softmax<axis=1>(flat) }"
    project.single("onnx", graph(text, to=np.int64(target)), {"x": normal(4, 2, 4)})
    with pytest.raises(PipelineError, match=r"(?s)(?=.*batch)(?=.*Reshape_0)"):
        project.update()
    assert not project.engine_folder().exists()


@pytest.mark.parametrize(
    "body", ["y, m, v = BatchNormalization<training_mode=1>(x, a, a, a, a)", "y = Dropout(x, half, yes)"]
)
def test_training_mode_names_the_node_and_eval(project, body):
    weights = {"a": np.ones(3, np.float32), "half": np.float32(0.5), "yes": np.True_}
    model = graph(f"(float[batch, 3, 4] x) => (float[batch, 3, 4] y) {{ {body} }}", **weights)
    project.single("onnx", model, {"x": normal(4, 3, 4)})
    with pytest.raises(PipelineError, match=r"(?s)(BatchNormalization|Dropout)_0.*eval\(\)"):
        project.update()


@pytest.mark.engine_or_graph
def test_an_overflowing_norm_stays_in_fp32_and_the_report_names_its_nodes(project, capsys):
    x = 300 * normal(4, 32)
    model = graph(NORM, two=np.float32(2), eps=np.float32(1e-5))
    project.single("onnx", model, {"x": x}, engine={"precision": "fp16"})
    entry = project.expect({"x": x}, y=x / np.sqrt((x**2).mean(1, keepdims=True)))
    assert {"Pow_0", "ReduceMean_1"} <= {node["name"] for node in entry["fp32_nodes"]}
    assert "kept in fp32: Pow_0" in capsys.readouterr().out


@pytest.mark.engine_or_graph
def test_overflow_is_found_on_a_late_sample_and_is_not_hidden_without_repair(project):
    text = "(float[batch, 8] x) => (float[batch, 8] y) { big = MatMul(x, w) y = MatMul(big, back) }"
    model = graph(text, w=1000 * normal(8, 8), back=normal(8, 8, seed=1) / 1000)
    x = normal(100, 8)
    x[-1] *= 100
    project.single("onnx", model, {"x": x}, engine={"precision": "fp16"})
    project.expect({"x": x[-2:]}, y=x[-2:] @ normal(8, 8) @ normal(8, 8, seed=1))
    project.single("onnx", model, {"x": x}, engine={"precision": "fp16", "repair": False})
    entry = project.entry()
    assert (entry["status"], entry["first_difference"], entry["fp32_nodes"]) == ("failed", "precision", [])


@pytest.mark.engine_or_graph
def test_lookalike_tensors_are_bound_by_name(project):
    text = """(int64[batch, 6] words, int64[batch, 6] kinds) => (float[batch, 6, 4] z_gap, float[batch, 6, 4] a_kind) {
        a_kind = Gather(table, kinds) word = Gather(table, words) z_gap = Sub(word, a_kind) }"""
    table, words = normal(50, 4), np.arange(24).reshape(4, 6) + 2
    feed = {"kinds": words % 2, "words": words}
    project.single("onnx", graph(text, table=table), feed)
    project.expect(feed, z_gap=table[words] - table[words % 2], a_kind=table[words % 2])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.engine_or_graph
def test_a_uint8_image_is_cast_before_it_is_rearranged(project, precision):
    text = """(uint8[batch, 8, 8, 3] image) => (float[batch, 2, 8, 8] y) {
        planes = Transpose<perm=[0, 3, 1, 2]>(image) real = Cast<to=1>(planes) y = Conv(real, kernel) }"""
    kernel = normal(2, 3, 1, 1) / 255
    image = np.asfortranarray(np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8))
    project.single("onnx", graph(text, kernel=kernel), {"image": image}, engine={"precision": precision})
    project.expect({"image": image}, y=np.einsum("nhwc,oc->nohw", image, kernel[..., 0, 0]))
    assert project.manifest().inputs[0].dtype == "uint8"


def test_a_data_dependent_shape_names_the_node_and_the_backend_that_can(project):
    text = "(float[batch, 16] x) => (int64[2, found] hits) { keep = Greater(x, limit) hits = NonZero(keep) }"
    project.single("onnx", graph(text, limit=np.float32(10)), {"x": 10 * normal(4, 16)}, engine={"backend": "rtx"})
    with pytest.raises(PipelineError, match=r"NonZero_1.*`backend: tensorrt`"):
        project.update()


@pytest.mark.engine_or_graph
def test_editing_external_weights_reruns_the_chain(project):
    x = normal(4, 8)
    onnx.save(dense(), project.root / "models/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    project.single("onnx", "models/m.onnx", {"x": x})
    project.expect({"x": x}, y=np.tanh(x @ normal(8, 4)))
    (project.root / "models/w.bin").write_bytes(normal(8, 4, seed=1).tobytes())
    project.expect({"x": x}, y=np.tanh(x @ normal(8, 4, seed=1)))


def test_an_unsupported_node_is_refused_before_the_precision_work(project):
    model = graph("(float[batch, 3, 3] x) => (float[batch] y) { y = Det(x) }")
    project.single("onnx", model, {"x": normal(4, 3, 3)}, {"precision": "int8" if RTX >= (1, 5) else "fp16"})
    with pytest.raises(PipelineError, match=r"(?s)^precision@e: .*Det_0': not supported"):
        project.update()


def test_every_unsupported_node_is_listed_with_its_way_out(project):
    model = graph("(float[batch, 3, 3] x) => (float[distinct] y) { volume = Det(x) y = Unique(volume) }")
    project.single("onnx", model, {"x": normal(4, 3, 3)})
    with pytest.raises(
        PipelineError, match=r"(?s)Det_0': not supported\. Write.*Unique_1': not supported\..*np\.unique"
    ):
        project.update()
