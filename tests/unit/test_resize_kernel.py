"""The kernel's arithmetic, compiled for the CPU. tests/gpu/test_gpu_images.py runs it on a GPU."""

import ctypes
import io

import numpy as np
import pytest
from gpu.test_gpu_images import photo
from PIL import Image
from support import REPOSITORY, shell

from pipeline.config.model import Images
from pipeline.data import gpu_images, images, jpeg

ON_THE_CPU = """
#include <math.h>
#define __device__
#define __global__
typedef float Value;
struct { int x, y; } blockIdx, blockDim = {1, 1}, threadIdx;
#include "resize.cu"
extern "C" void run(Source* source, Value* levels, Value* batch, int w, int h, int how, int pad, int bgr, int planar) {
    for (blockIdx.x = 0; blockIdx.x < w * h; blockIdx.x++) resize(source, levels, batch, w, h, how, pad, bgr, planar);
}
"""
GEOMETRIES = [
    {"resize": "stretch"},
    {"resize": "stretch", "interpolation": "opencv", "color": "bgr"},
    {"resize": "letterbox", "layout": "nhwc"},
    {"resize": "letterbox", "interpolation": "bicubic", "pad": 7},
    {"resize": "crop", "crop_fraction": 0.875, "interpolation": "bicubic"},
    {"resize": "crop", "shorter_side": 37, "interpolation": "bicubic"},
    {"resize": "crop", "shorter_side": 36, "margin": "down"},
]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "run.cpp").write_text(ON_THE_CPU, encoding="utf-8")
    shell("c++", "-shared", "-fPIC", "-I", REPOSITORY / "pipeline/data", "-o", "run.so", "run.cpp", cwd=folder)
    return ctypes.CDLL(str(folder / "run.so")).run


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_it_gives_the_pixels_of_the_cpu_route_at_any_size_and_orientation(kernel, geometry):
    settings, draw = Images(**{"size": (24, 32), "layout": "nchw", "scale": 1, **geometry}), np.random.default_rng(0)
    for number in range(40):
        stored = draw.integers(48, 208, (*draw.integers(1 if number % 5 == 0 else 12, 150, 2), 3), np.uint8)
        (exif := Image.Exif())[274] = orientation = 1 + number % 8
        Image.fromarray(stored).save(content := io.BytesIO(), "png", exif=exif)
        wanted = images.load(content.getvalue(), settings)
        source = np.array(jpeg.upright(stored.__array_interface__, orientation), float)
        table = np.concatenate([source, *images.placement(source[1:3], settings)])
        arrays = table, np.ascontiguousarray(images.levels(settings)), (got := np.empty(wanted.shape, np.float32))
        kernel(*(ctypes.c_void_p(array.ctypes.data) for array in arrays), *gpu_images.kernel_numbers(settings))
        apart = np.abs(got - wanted)
        assert apart.max() <= (0 if settings.sampling == "opencv" else 2) and apart.mean() < 0.4, stored.shape


def test_only_a_whole_jpeg_in_the_usual_colours_goes_to_the_gpu():
    assert [jpeg.header(photo(1, orientation=n)).orientation for n in (1, 6)] == [1, 6]
    assert jpeg.header(photo(1, "L", progressive=True)) == (157 * 101, 1)
    whole = photo(1)
    others = [photo(1, "CMYK"), photo(1, keep_rgb=True), photo(1, kind="png"), whole[:-9], whole[:60] + whole[-2:], b""]
    assert set(map(jpeg.header, others)) == {None}
