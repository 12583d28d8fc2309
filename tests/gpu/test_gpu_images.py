import io
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from integration.test_tasks import SIZES
from PIL import Image
from support import assert_close

import pipeline
from pipeline import tasks
from pipeline.data import gpu_images, jpeg
from pipeline.runtime import InputError, Manifest

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not gpu_images.is_installed(), reason="needs the `images` extra")]


def photo(seed, mode="RGB", kind="jpeg", orientation=1, **options):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    (exif := Image.Exif())[274] = orientation
    image = Image.fromarray(coarse).resize((150 + 7 * seed, 101), Image.Resampling.BICUBIC).convert(mode)
    image.save(content := io.BytesIO(), kind, exif=exif, **options)
    return content.getvalue()


def classifier(folder, **settings):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=32, patch_size=8, intermediate_size=64, num_labels=20, **SIZES)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875)
    for part in (transformers.ViTForImageClassification(config), processor):
        part.save_pretrained(folder / "net")
    return pipeline.optimize(folder / "net", list(map(photo, range(8))), output_dir=folder / "engine", **settings)


def test_every_kind_of_file_gives_the_answer_of_the_cpu_route(tmp_path):
    result = classifier(tmp_path, precision="fp16")
    assert result.status == "passed" and result.verdict.gpu_decoding.by_default, result.verdict.gpu_decoding
    files = [photo(1, orientation=number) for number in range(1, 9)]
    files += [
        photo(2, "CMYK"),
        photo(3, "L"),
        photo(4, kind="png"),
        photo(5, "RGBA", "png"),
        photo(6, progressive=True),
    ]
    files += [photo(7, subsampling=0), photo(8, keep_rgb=True), photo(9) + b"trailer", photo(1, kind="webp")]
    with tasks.load(result.folder) as task:
        got = task(files * 9)["logits"]
        assert task._open._on_gpu.has_decoded
        assert_close(task(files[:1])["logits"], got[:1])
        answers = task.map([*files, photo(1)[:900], *files])
        assert len([next(answers) for _ in files]) == len(files)
        with pytest.raises(InputError, match=f"Sample {len(files) + 1} .*cannot be read as an image"):
            next(answers)
    manifest = Manifest.load(result.folder)
    replace(manifest, findings=replace(manifest.findings, gpu_decoding=False)).save(result.folder)
    with tasks.load(result.folder) as task:
        for own, wanted in zip(got, task(files * 9)["logits"], strict=True):
            assert_close(own, wanted, 0.02)


def test_an_engine_that_fails_on_the_decoders_pixels_is_served_from_the_cpu(tmp_path, monkeypatch):
    real = jpeg.upright
    monkeypatch.setattr(jpeg, "upright", lambda array, orientation: real(array, 2))
    result = classifier(tmp_path, precision="fp16", validate={"max_error": 0.01})
    assert result.status == "passed" and "decodes images on the CPU" in result.verdict.warnings[0]
    with tasks.load(result.folder) as task:
        assert task._open._on_gpu is None
