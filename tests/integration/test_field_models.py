"""Files as other tools write them, through `convert`. With a GPU, their engines are run."""

import ctypes.util
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization
from ort_quantizer import quantize
from PIL import Image
from support import BACKEND, GOOD, RELEASE, dense, graph, normal

from pipeline.errors import PipelineError
from pipeline.graph import simplify
from pipeline.runtime import Manifest

pytestmark = pytest.mark.engine_or_graph
X = {"x": normal(4, 4, 6, 6)}
CNN = """c = Conv<pads=[1, 1, 1, 1]>(x, w, b) r = Relu(c) g = GlobalAveragePool(r) f = Reshape(g, flat)
    y = Gemm(f, v, b)"""
CONSTANTS = {
    "w": normal(4, 4, 3, 3) / 6,
    "b": normal(4),
    "v": normal(4, 4),
    "gain": normal(6),
    "halves": np.float32([1, 1, 0.5, 0.5]),
    "last": np.int64([-1]),
    "places": np.int64([[0], [2], [2], [1]]),
    "rows": np.int64([0, 4, 36]),
    "image": np.int64([7, 7]),
    "block": np.int64([2, 2]),
    "six": np.int64(6),
    "flat": np.int64([-1, 4]),
}


def write(body, opset=18, batch="batch", **more):
    used = {name: array for name, array in (CONSTANTS | more).items() if f" {name}" in body}
    model = graph(f"(float[{batch}, 4, 6, 6] x) => (float y) {{ {body} }}", opset, **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    if "com.microsoft" in body:
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, "m.onnx")
    np.savez("d.npz", **X)


def convert(run, *flags):
    result = run("convert", "m.onnx", "-o", "m.trt", "--json", *flags)
    assert result["status"] == ("unverified" if result["needs_samples"] else GOOD), result["reason"]
    return result, Manifest.read(Path("m.trt.manifest.json"))


REWRITTEN = {
    "ort-fused": ("a = com.microsoft.BiasGelu(x, gain) y = SimplifiedLayerNormalization(a, gain)", 18),
    "functions": ("y = CenterCropPad<axes=[2, 3]>(x, image)", 18),
    "sequences": (
        "e = SequenceEmpty() a = SequenceInsert(e, x) l = SequenceInsert(a, x) y = ConcatFromSequence<axis=1>(l)",
        18,
    ),
    "scatter": (
        't = Transpose<perm=[1, 0, 2, 3]>(x) s = ScatterND<reduction="add">(t, places, t) '
        "y = Transpose<perm=[1, 0, 2, 3]>(s)",
        18,
    ),
    "dft": ("u = Unsqueeze(x, last) y = DFT<axis=3, onesided=1>(u)", 18),
    "col2im": ("r = Reshape(x, rows) y = Col2Im(r, image, block)", 18),
    "deform-conv": (
        "o = Concat<axis=1>(x, x, x, x, x) a, z = Split<axis=1>(o, parts) y = DeformConv<pads=[1, 1, 1, 1]>(x, w, a)",
        19,
    ),
    "antialias": ('y = Resize<mode="linear", antialias=1>(x, , halves)', 18),
    "einsum": ('y = Einsum<equation="B C I D, B C J D -> B C I J">(x, x)', 18),
    "bits": ("i = Cast<to=7>(x) a = BitwiseAnd(i, six) y = Cast<to=1>(a)", 18),
    "ceil-mode": ("y = MaxPool<kernel_shape=[2, 2], strides=[7, 7], pads=[1, 1, 1, 1], ceil_mode=1>(x)", 22),
}


@pytest.mark.parametrize("precision", [[], ["--fp16"]], ids=["fp32", "fp16"])
@pytest.mark.parametrize("rewrite", REWRITTEN)
def test_what_tensorrt_lacks_is_rewritten_and_named(run, rewrite, precision):
    write(*REWRITTEN[rewrite], parts=np.int64([18, 2]))
    np.savez("d.npz", x=np.round(X["x"] * 8) / 4)
    assert convert(run, "--data=d.npz", *precision)[0]["rewrites"].keys() - {"sigmoid-gelu"} == {rewrite}


@pytest.mark.skipif(BACKEND.name != "rtx" or RELEASE >= (1, 5), reason="these are faults of RTX 1.4")
@pytest.mark.parametrize("kept", [[], ["--layerPrecisions=Reshape_*:fp32,Transpose_*:fp32"]])
def test_patches_and_their_attention_are_right_as_in_sam(run, kept):
    text = """(float[1, 3, 64, 64] x) => (float[1, 16, 16, 128] y) {
        p = Conv<strides=[4, 4]>(x, patch) c = Conv(p, mix) h = Reshape(c, heads) q = Transpose<perm=[0, 1, 3, 2]>(h)
        s = MatMul(q, h) t = Mul(s, scale) a = Softmax(t) v = MatMul(a, q)
        g = Reshape(v, grid) u = Transpose<perm=[0, 2, 3, 1, 4]>(g) m = Reshape(u, merged) y = MatMul(m, w) }"""
    weights = {"patch": normal(128, 3, 4, 4) / 7, "mix": normal(128, 128, 1, 1) / 11, "w": normal(128, 128) / 11}
    shapes = {"heads": [1, 2, 64, 256], "grid": [1, 2, 16, 16, 64], "merged": [1, 16, 16, 128]}
    onnx.save(graph(text, **weights, **shapes, scale=np.float32(0.125)), "m.onnx")
    np.savez("d.npz", x=normal(4, 3, 64, 64))
    rewrites = convert(run, "--data=d.npz", "--fp16", *kept)[0]["rewrites"]
    assert rewrites.keys() >= {"space-to-depth", "conv-pairs", "grid-heads"}


@pytest.mark.skipif(BACKEND.name != "rtx", reason="only RTX gets this rewrite")
def test_attention_with_relative_positions_over_a_large_grid_is_right_as_in_sam(run):
    text = """(float[1, 2, 1024, 64] x) => (float[1, 2, 1024, 64] y) {
        g = Reshape(x, grid) r = Einsum<equation="bhwc,hkc->bhwk">(g, h) c = Einsum<equation="bhwc,wkc->bhwk">(g, w)
        rows = Unsqueeze(r, last) columns = Unsqueeze(c, third) both = Add(rows, columns) bias = Reshape(both, square)
        k = Transpose<perm=[0, 1, 3, 2]>(x) s = MatMul(x, k) t = Mul(s, scale) u = Add(t, bias) a = Softmax(u)
        y = MatMul(a, x) }"""
    weights = {"h": normal(32, 32, 64) / 4, "w": normal(32, 32, 64, seed=1) / 4, "scale": np.float32(0.02)}
    shapes = {"grid": [2, 32, 32, 64], "square": [1, 2, 1024, 1024], "last": [4], "third": [3]}
    onnx.save(graph(text, **weights, **shapes), "m.onnx")
    np.savez("d.npz", x=normal(2, 2, 1024, 64))
    assert convert(run, "--data=d.npz", "--fp16")[0]["rewrites"]["grid-bias"] == 1


def write_roi_align(sampling_ratio):
    text = f"""(float[2, 8, 40, 300] x, float[n, 4] boxes, int64[n] images) => (float[n, 8, 3, 4] y) {{
        c = Conv(x, w) y = RoiAlign<output_height=3, output_width=4, {sampling_ratio=}>(c, boxes, images) }}"""
    onnx.save(graph(text, w=normal(8, 8, 1, 1)), "m.onnx")
    boxes = np.float32([[-3, -2, 7, 9], [281, 30, 304, 44], [257, 3, 270, 20], [9, 9, 9.5, 9.25], [0, 0, 300, 40]])
    np.savez("d.npz", x=normal(2, 8, 40, 300), boxes=boxes, images=np.int64([0, 1, 1, 0, 1]))


@pytest.mark.skipif(BACKEND.name != "rtx" and RELEASE >= (10, 0), reason="these releases keep their plugin")
@pytest.mark.parametrize("precision", [[], ["--fp16"]], ids=["fp32", "fp16"])
def test_roi_align_needs_no_plugin(run, precision):
    write_roi_align(2)
    assert convert(run, "--data=d.npz", *precision)[0]["rewrites"]["roi-align"] == 1


def test_roi_align_with_no_sampling_ratio_is_built_by_the_plugin_or_refused_with_a_way_out(run):
    write_roi_align(0)
    if BACKEND.has_plugin_layers and ctypes.util.find_library("nvinfer_vc_plugin"):
        assert "roi-align" not in convert(run, "--data=d.npz")[0]["rewrites"]
    else:
        said = run("convert", "m.onnx", "-o", "m.trt", "--data=d.npz", code=1)
        assert "RoiAlign node" in said and "a `sampling_ratio` above 0" in said


def test_a_rewrite_is_in_the_report_and_can_be_switched_off(project, monkeypatch):
    monkeypatch.chdir(project.root)
    write(*REWRITTEN["ceil-mode"])
    project.single("onnx", "m.onnx", X)
    assert project.entry()["rewrites"] == {"ceil-mode": 1}
    assert "ceil-mode (1 node)" in (project.root / "reports/index.html").read_text(encoding="utf-8")
    project.single("onnx", "m.onnx", X, skip_rewrites="ceil-mode")
    with pytest.raises(PipelineError, match="would keep a last window"):
        project.update()


@pytest.mark.skipif(BACKEND.name != "rtx" and RELEASE >= (10, 0), reason="these releases build NMS as it is")
def test_a_padded_nms_stays_in_fp32_in_an_fp16_engine(project):
    """Detectors move each class's boxes away from the others', beyond what fp16 holds."""
    text = """(float[1, 64, 4] boxes, float[1, 1, 64] scores) => (float[40, 1] kept, float[1, 1, 8] y) {
        found = NonMaxSuppression<center_point_box=1>(boxes, scores, most, iou) rows = Gather<axis=1>(found, last)
        numbers = Cast<to=1>(rows) size = Shape(numbers) lacking = Sub(whole, size) pads = Concat<axis=0>(none, lacking)
        kept = Pad(numbers, pads) y = MatMul(scores, w) }"""
    model = graph(text, most=[40], iou=np.float32([0.4]), last=[2], whole=[40, 1], none=[0, 0], w=normal(64, 8))
    draw = np.random.default_rng(0)
    boxes, scores = draw.uniform(1, 6, (1, 64, 4)) + np.array([1e5, 1e5, 0, 0]), draw.permutation(64) / 128 + 0.25
    project.single("onnx", model, {"boxes": boxes.astype("f"), "scores": np.float32([[scores]])}, {"precision": "fp16"})
    entry = project.entry()
    assert (entry["status"], "fixed-nms" in entry["rewrites"]) == (GOOD, True), entry["reason"]
    assert entry["low_precision_share"] > 0


@pytest.mark.skipif(BACKEND.name != "rtx", reason="full TensorRT can also build NMS as it is")
def test_a_rewrite_for_one_backend_can_be_switched_off_too(project):
    from unit.test_nms import Padded, candidates, exported  # it needs PyTorch, which the other tests do not

    model, feed = ir.to_proto(exported(Padded())), candidates(0, 60, 1, 1)
    project.single("onnx", model, {model.graph.input[0].name: feed})
    assert (project.entry()["status"], "fixed-nms" in project.entry()["rewrites"]) == (GOOD, True)
    project.single("onnx", model, {model.graph.input[0].name: feed}, skip_rewrites="fixed-nms")
    with pytest.raises(PipelineError, match="NonMaxSuppression"):
        project.update()


@pytest.mark.parametrize(
    ("options", "flags", "rewrite"),
    [
        ({"extra_options": {"ActivationSymmetric": True}}, ["--int8", "--shapes=x:4x4x6x6"], "int32-bias"),
        ({}, ["--data=d.npz"], "quantized"),
        (
            {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8},
            ["--data=d.npz"],
            "quantized",
        ),
        (None, ["--data=d.npz"], "quantized"),
    ],
)
def test_onnx_runtimes_quantized_files_build(run, options, flags, rewrite):
    write(CNN if rewrite == "quantized" else "f = Flatten(x) y = Gemm(f, wide, b)", 17, wide=normal(144, 4))
    quantize(Path("m.onnx"), None if options is None else X, **options or {})
    result, _ = convert(run, *flags)
    assert list(result["rewrites"]) == [rewrite]
    assert any("built in float" in text for text in result["warnings"]) == (rewrite == "quantized")


@pytest.mark.parametrize("onnxsim", ["works", "fails"])
@pytest.mark.parametrize("body", ["f = Flatten(x) y = MatMul(f, wide)", "y = Conv(x, w)"])
@pytest.mark.parametrize("form", ["dynamic", "operators"])
def test_int8_weights_with_uint8_activations_have_an_exact_reference_on_any_cpu(run, monkeypatch, form, body, onnxsim):
    write(body, 17, wide=normal(144, 4))
    static = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}
    feed, options = (None, {}) if form == "dynamic" else (X, static)
    quantize(Path("m.onnx"), feed, weight_type=quantization.QuantType.QInt8, **options)
    if onnxsim == "fails":
        monkeypatch.setattr(simplify, "simplified", lambda model: 1 / 0)
    assert list(convert(run, "--data=d.npz")[0]["rewrites"]) == ["quantized"]


def test_a_fixed_batch_becomes_dynamic_on_request(run):
    write(CNN, batch=1, flat=np.int64([1, 4]))
    result, manifest = convert(run, "--minShapes=x:1x4x6x6", "--maxShapes=x:8x4x6x6")
    assert (manifest.dims["batch"].max, result["batch_independent"]) == (8, True)


def test_a_freed_batch_may_be_on_a_later_axis_or_a_multiple_and_gets_its_class_token(run):
    text = """(float[1, 4, 8] x) => (float[5, 8] rows, float[5, 1, 8] turned, float[1, 1, 8] same) {
        all = Concat<axis=1>(token, x) rows = Reshape(all, flat) turned = Transpose<perm=[1, 0, 2]>(all)
        same = Tanh(token) }"""
    onnx.save(graph(text, token=normal(1, 1, 8), flat=np.int64([5, 8])), "m.onnx")
    assert convert(run, "--minShapes=x:1x4x8", "--maxShapes=x:3x4x8")[1].dims["batch"].max == 3


def test_a_batch_that_cannot_be_freed_is_refused_though_the_samples_would_hide_that(run):
    text = "(float[1, 4] x, float[1, 4] mask) => (float[1, 4] y) { first = Gather(mask, zero) y = Mul(x, first) }"
    onnx.save(graph(text, zero=np.int64([0])), "m.onnx")
    np.savez("d.npz", x=normal(4, 4), mask=np.ones((4, 4), "f"))
    said = run("convert", "m.onnx", "--data=d.npz", "--minShapes=*:1x4", "--maxShapes=*:4x4", code=2)
    assert "Export it again with a dynamic batch" in said


@pytest.mark.parametrize("most", [1, 4])
def test_a_mask_is_as_long_as_the_cache_and_the_new_tokens(run, most):
    text = f"""(float[1, {"seq" if most > 1 else 1}] x, float[1, p] past, float[1, t] mask) => (float[1, t] y) {{
        all = Concat<axis=1>(past, x) y = Mul(all, mask) }}"""
    onnx.save(graph(text), "m.onnx")
    shapes = ["--minShapes=x:1x1,past:1x0,mask:1x1", "--optShapes=x:1x1,past:1x8,mask:1x9"]
    _, manifest = convert(run, *shapes, f"--maxShapes=x:1x{most},past:1x16,mask:1x{16 + most}")
    assert manifest.dims["t"].equals == ("p + seq" if most > 1 else "p + 1")


def test_a_file_of_an_old_opset_is_rewritten_too(run):
    write(
        "q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero)",
        10,
        scale=np.float32(0.1),
        zero=np.uint8(99),
    )
    assert convert(run, "--data=d.npz")[0]["rewrites"] == {"quantized": 2}


@pytest.mark.parametrize(("flags", "step"), [([], 8), (["--shapeStep=16"], 16)])
def test_the_step_is_inferred_from_the_sizes_given(run, flags, step):
    body = "s = AveragePool<kernel_shape=[8], strides=[8]>(x) l = Resize(s, , up) y = Add(x, l)"
    onnx.save(graph(f"(float[1, 1, w] x) => (float[1, 1, w] y) {{ {body} }}", up=np.float32([1, 1, 8])), "m.onnx")
    _, manifest = convert(run, "--minShapes=x:1x1x32", "--optShapes=x:1x1x64", "--maxShapes=x:1x1x128", *flags)
    assert manifest.dims["w"].step == step


@pytest.mark.parametrize(
    "flags", [["--data=d.npz"], ["--minShapes=x:1x8,state:2x1x8", "--maxShapes=x:8x8,state:2x8x8"]]
)
def test_a_state_follows_the_batch_and_may_be_given_back(run, flags):
    text = "(float[?, 8] x, float[2, ?, 8] state) => (float[2, ?, 8] y, float[2, ?, 8] state) { y = Add(state, x) }"
    onnx.save(graph(text), "m.onnx")
    np.savez("d.npz", x=normal(4, 8), state=normal(2, 4, 8))
    _, manifest = convert(run, *flags)
    assert [tensor.shape for tensor in manifest.inputs] == [("batch", 8), (2, "batch", 8)]
    assert [tensor.name for tensor in manifest.outputs] == ["y", "state_out"]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (
            "n = RandomNormalLike(x) y = Add(x, n)",
            "RandomNormalLike node 'RandomNormalLike_0'.\nMake the noise an input",
        ),
        ("f = Flatten(x) t = Tile(f, times) y, i = TopK(t, many)", "TensorRT sorts at most 3,840 values"),
        ("a = Det(x) c = Det(x2) e = Det(x3) y = Sum(a, c, e)", "Det: 3 nodes, such as"),
    ],
)
def test_what_cannot_convert_gets_one_message_with_the_way_out(run, body, said):
    write(
        f"x2 = Tanh(x) x3 = Relu(x) {body}" if "Det" in body else body, times=np.int64([1, 30]), many=np.int64([4000])
    )
    assert run("convert", "m.onnx", "--data=d.npz", code=1).count(said) == 1


def test_trtexecs_other_flags_are_honoured_or_noted(run):
    write(CNN)
    formats = ["--fp16", "--inputIOFormats=fp16:chw", "--outputIOFormats=fp16:chw", "--layerPrecisions=Gemm*:fp32"]
    profiles = ["--profile=0", "--optShapes=x:1x4x6x6", "--profile=1", "--minShapes=x:2x4x6x6", "--maxShapes=x:8x4x6x6"]
    result, manifest = convert(run, *formats, *profiles, "--workspace=4G", "--device=0")
    assert {tensor.dtype for tensor in (*manifest.inputs, *manifest.outputs)} == {"float16"}
    assert (manifest.options["workspace"], len(result["fp32_nodes"])) == (4 << 30, 1)
    assert [(p.shapes["x"].min[0], p.shapes["x"].max[0]) for p in manifest.profiles[:2]] == [(1, 1), (2, 8)]
    assert len(convert(run, "--fp16", "--layerOutputTypes=Gemm*:fp32")[0]["fp32_nodes"]) == 1
    Path("weights.onnx").touch()
    assert "would overwrite weights.onnx" in run("convert", "m.onnx", "--stripWeights", "-o", "m.trt", code=2)
    said = run("convert", "m.onnx", "--useCudaGraph", "--warmUp=500", "--tacticSources=-CUDNN")
    assert "no effect on the engine: --useCudaGraph, --warmUp, --tacticSources" in said
    assert "fp16:chw to both" in run("convert", "m.onnx", "--fp16", "--inputIOFormats=fp16:chw", code=2)
    assert "'x' is float32" in run("convert", "m.onnx", "--inputIOFormats=uint8:chw", code=2)


def test_a_file_in_fp16_is_labelled_so(run):
    text = "(float16[batch, 8] x) => (float16[batch, 4] y) { y = MatMul(x, w) }"
    onnx.save(graph(text, w=np.float16(normal(8, 4))), "m.onnx")
    assert convert(run)[1].precision == "fp16"
    onnx.save(dense(), "m.onnx")
    assert convert(run)[1].precision == "fp32"


def test_a_folder_of_images_is_data(run):
    onnx.save(graph("(float[batch, 3, 6, 6] x) => (float[batch, 3, 6, 6] y) { y = Tanh(x) }"), "m.onnx")
    Path("photos").mkdir()
    for number in range(3):
        Image.fromarray(np.uint8(normal(9, 7, 3, seed=number).clip(0, 2) * 99)).save(f"photos/{number}.png")
    result, _ = convert(run, "--data=photos", "--mean=0.5")
    assert (result["samples"], result["random_inputs"]) == (3, False)


def test_images_go_into_a_uint8_input_as_they_are(run):
    onnx.save(graph("(uint8[batch, 6, 6, 3] x) => (float[batch, 6, 6, 3] y) { y = Cast<to=1>(x) }"), "m.onnx")
    Path("photos").mkdir()
    Image.fromarray(np.uint8(normal(6, 6, 3).clip(0, 2) * 99)).save("photos/0.png")
    assert "The samples are rgb images. " in run("convert", "m.onnx", "--data=photos")
