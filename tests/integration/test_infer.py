"""`infer`, and engines that have no manifest."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import HAS_GPU, assert_close, normal

from pipeline.cli import samples
from pipeline.runtime.engine import locate
from pipeline.runtime.manifest import Tensor

NO_GPU = 0 if HAS_GPU else 1


def test_the_copied_form_is_nhwc_unless_torch_mode_is_given(run, means_engine):
    engine = means_engine
    sizes = [f"--model={engine}", "--b", "1", "--h", "16", "--w", "8"]
    assert "As NHWC the sizes give [1, 16, 8, 3]" in run("infer", *sizes, "-c", "3", code=2)
    text = run("infer", *sizes, "--c", "3", "--torch_mode", code=NO_GPU)
    assert ("image float32[1, 3, 16, 8]" if HAS_GPU else "needs an NVIDIA GPU") in text


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--shapes=image:99999999999x3x8x8"], 1, "batch 1 to 4"),
        (["--input", "gone.npz"], 2, "gone.npz does not exist"),
        (["--input", "flat.npz"], 2, "has shape [2, 5]"),
        (["--input", "objects.npz"], 1, "never unpickled"),
        (["--input", "flat.npz", "--output", "flat.npz"], 2, "other than the input"),
        (["--input", "flat.npz", "--b", "2"], 2, "shapes of their own"),
        (["--input", "red.png", "--mean", "1,2"], 2, "one for each of the 3 channels"),
        (["--input", "flat.npz", "--scale", "0", "--bgr"], 2, "Remove --scale, --bgr"),
        (["--mean", "0.5"], 2, "Remove --mean"),
        (["--input", "red.png", "--b", "4"], 2, "Remove --shapes and --b"),
        (["--input", "red.png", "--shapes=image:1x3x4x4"], 2, "Remove --shapes and --b"),
        (["--input", "red.png", "-c", "1"], 2, "with 3 channels"),
        (["--b", "0"], 2, "from 1 up"),
        (["--model=other.trt"], 2, "Name one engine"),
    ],
)
def test_wrong_input_is_refused_before_the_engine_loads(run, means_engine, arguments, code, message):
    engine = means_engine
    np.savez("flat.npz", image=normal(2, 5))
    np.savez("objects.npz", image=np.array([{}]))
    Image.new("RGB", (5, 5), "red").save("red.png")
    assert message in run("infer", engine, *arguments, code=code)


def test_images_get_the_engines_layout_and_long_feeds_its_batches(means_engine, tmp_path):
    engine = means_engine
    Image.new("RGB", (5, 9), (255, 51, 0)).save(file := tmp_path / "a.png")
    unset = dict.fromkeys(["b", "h", "w", "c", "scale", "std", "torch_mode", "shapes"])
    options = Namespace(input=[file] * 6, resize="crop", bgr=True, mean=[0.5], **unset)
    feed, origin = samples.read(manifest := locate(engine)[1], options)
    assert feed["image"].shape == (6, 3, 8, 8) and "6 bgr images" in origin
    assert_close(feed["image"][0, :, 0, 0], [-0.5, -0.3, 0.5])
    assert [(len(batch["image"]), rows) for batch, rows in samples.in_batches(manifest, feed)] == [(4, 4), (2, 2)]
    fixed = replace(manifest, inputs=(Tensor("image", "float32", (8, 3, 8, 8)),))
    assert [(len(batch["image"]), rows) for batch, rows in samples.in_batches(fixed, feed)] == [(8, 6)]
    sequence = replace(manifest, inputs=(Tensor("x", "float32", ("h", 1, 4)),))
    assert [rows for _, rows in samples.in_batches(sequence, {"x": normal(40, 1, 4)})] == [None]
