"""Trained models, from their makers' own packages, through `convert`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import GOOD, fetch

from pipeline.runtime import Manifest

pytestmark = [pytest.mark.slow, pytest.mark.engine_or_graph]


def test_rapidocrs_detector_takes_a_range_of_sizes(run, tmp_path):
    fetch(tmp_path, "rapidocr==3.10.0")
    Path("pages").mkdir()
    for number in range(3):
        page, corner = Image.new("RGB", (320, 320), "white"), (10 + 9 * number, 20 + 30 * number)
        ImageDraw.Draw(page).multiline_text(
            corner, "Any model in\nan engine out\n0123456789", "black", font_size=24 + 4 * number
        )
        page.save(f"pages/{number}.png")
    shapes = ["--minShapes=x:1x3x160x160", "--optShapes=x:1x3x320x320", "--maxShapes=x:1x3x640x640"]
    flags = ["--fp16", "--data=pages", "--mean=0.5", "--std=0.5", *shapes]
    result = run("convert", "rapidocr/models/PP-OCRv6_det_small.onnx", "-o", "m.trt", *flags, "--json")
    assert result["status"] == GOOD
    assert [sizes.step for axis, sizes in Manifest.read(Path(result["manifest"])).dims.items() if axis != "batch"] == [
        32,
        32,
    ]


def test_silero_vad_takes_a_dynamic_batch(run, tmp_path):
    fetch(tmp_path, "silero-vad==6.3")
    draw = np.random.default_rng(0)
    phase = 2 * np.pi * draw.uniform(100, 220, (8, 1)) * np.arange(576) / 16000
    vowels = sum(np.sin(k * phase) / k for k in range(1, 12)) * draw.uniform(0.01, 0.3, (8, 1))
    np.savez("d.npz", input=np.float32(vowels), state=np.zeros((2, 8, 128), "f"), sr=np.int64(16000))
    result = run("convert", "silero_vad/data/silero_vad.onnx", "--data=d.npz", "--json")
    assert (result["status"], result["batch_independent"]) == (GOOD, True)
    assert result["interface"]["inputs"]["state"] == "float32[2, batch, 128]"
    assert result["interface"]["dims"]["batch"] == [1, 8, 1]
