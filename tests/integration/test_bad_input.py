"""Files as they really arrive, and advice that fits the fault."""

import struct
import zlib

import numpy as np
import onnx
import pytest
from PIL import Image
from support import dense, graph, normal

from pipeline.errors import PipelineError

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
MEANS = "(float[batch, 3, 4, 4] x) => (float[batch, 3] y) { y = ReduceMean<axes=[2, 3], keepdims=0>(x) }"


def png(depth, name=b"IDAT"):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    pixels = zlib.compress((b"\0" + bytes(range(12 * depth // 8))) * 4)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 4, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels[:6]) + chunk(name, pixels[6:]) + chunk(b"IEND", b"")


def with_images(project, **files):
    (folder := project.root / "images").mkdir()
    for name, content in {"good": png(8), **files}.items():
        (folder / f"{name}.png").write_bytes(content)
    images = {"size": [4, 4], "resize": "stretch", "layout": "nchw", "color": "rgb", "scale": 1.0}
    project.single("onnx", graph(MEANS), data="images", images=images)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (png(8, b"\0\1\2\3"), "bad.png"),
        (png(16), "bad.png has more than 8 bits"),
        (LFS_POINTER.encode(), "git lfs pull"),
    ],
    ids=["damaged", "deep", "pointer"],
)
def test_an_image_that_cannot_be_read_is_named(project, content, message):
    with_images(project, bad=content)
    with pytest.raises(PipelineError, match=message):
        project.update("reference")


def test_images_in_other_formats_are_not_dropped_in_silence(project):
    with_images(project)
    Image.new("RGB", (4, 4)).save(project.root / "images/other.pcx")
    assert any("left out (.pcx), such as other.pcx" in text for text in project.entry()["warnings"])


@pytest.mark.parametrize(
    ("labels", "why"),
    [
        (np.array(["cat", "dog"] * 2), "they are text"),
        (np.eye(4, dtype=int), "each has the shape [4]"),
        (np.arange(4) + 1, "from 0"),
    ],
)
def test_labels_that_cannot_be_used_are_explained(project, labels, why):
    project.single("onnx", dense(), {"x": normal(4, 8), "labels": labels})
    assert any("`labels`" in text and why in text for text in project.entry()["warnings"])


def test_samples_that_are_a_git_lfs_pointer(project):
    project.write("models/data.npz", LFS_POINTER)
    project.single("onnx", dense(), data="models/data.npz")
    with pytest.raises(PipelineError, match=r"data.npz is a Git LFS pointer.*git lfs pull"):
        project.update("save")


def test_external_weights_that_are_cut_short(project):
    onnx.save(dense(), project.root / "models/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    project.write("models/w.bin", "short")
    project.single("onnx", "models/m.onnx")
    with pytest.raises(PipelineError, match=r"w.bin is cut short.*Fetch or export it again"):
        project.update("save")


def test_a_batch_of_a_million_images_is_refused_at_its_setting(project):
    model = graph("(float[batch, 3, 224, 224] x) => (float[batch, 3, 224, 224] y) { y = Neg(x) }")
    project.single("onnx", model, {"x": normal(1, 3, 224, 224)}, dims={"batch": {"max": 1_000_000}})
    with pytest.raises(PipelineError, match=r"dims.batch: .*Lower the `max`"):
        project.update("reference")


def test_control_characters_in_a_name_do_not_reach_the_terminal(run):
    model = graph("(float[2, 2] x) => (float y) { y = Det(x) }")
    model.graph.node[0].name = "\x1b[2J\x07evil"
    onnx.save(model, "m.onnx")
    printed = run("convert", "m.onnx", "-o", "m.trt", code=1)
    assert r"\x1b[2J\x07evil" in printed and "\x1b[2J" not in printed


def test_no_tolerance_is_advised_for_nan(run):
    text = "(float[n, 8] x) => (float[n, 8] y) { h = MatMul(x, w) d = Sub(h, one) y = Div(d, d) }"
    onnx.save(graph(text, w=np.full((8, 8), 0.125, "f"), one=np.float32(1)), "m.onnx")
    np.savez("d.npz", x=np.float32([[1.0001], [2], [3], [4]]).repeat(8, 1))  # repair does not see the first
    printed = run("convert", "m.onnx", "-o", "m.trt", "--fp16", "--data", "d.npz", code=1)
    assert "No tolerance allows NaN" in printed and "--maxError" not in printed


def test_a_longer_search_is_not_advised_for_a_difference_at_export(project):
    source = """import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return x.tanh() + torch.compiler.is_exporting()"""
    project.write("models/net.py", source)
    project.single("torch", "models/net.py:Net", {"x": normal(8, 8)}, {"precision": "fp16"})
    entry = project.entry()
    assert entry["first_difference"] == "export" and "no precision or repair can help" in entry["reason"]
    assert "search." not in entry["reason"]
