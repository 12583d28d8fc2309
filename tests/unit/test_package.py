"""The Triton model repository, read with Triton's own protobuf schema."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from integration.test_package import parsed, tensors
from support import DATA

from pipeline.report import triton
from pipeline.runtime.manifest import Manifest, Range, Tensor

PLAIN = dataclasses.replace(Manifest.load(DATA / "manifest-1"), backend="tensorrt")


@pytest.mark.parametrize(
    ("shape", "sizes", "backend", "most", "dims"),
    [
        (("batch", "length"), Range(1, (1,), 8), "tensorrt", 8, [-1]),
        (("batch",), Range(1, (1,), 8), "tensorrt", 8, [1]),
        (("length", "batch"), Range(1, (1,), 8), "tensorrt", 0, [-1, -1]),
        (("batch", "batch"), Range(1, (1,), 8), "tensorrt", 0, [-1, -1]),
        (("batch", 3), Range(2, (2,), 8), "tensorrt", 0, [-1, 3]),
        (("batch", 3), Range(1, (1,), 9, 2), "tensorrt", 0, [-1, 3]),
        ((), Range(1, (1,), 8), "python", 0, [1]),
    ],
)
def test_dims_and_batching_follow_the_shapes(shape, sizes, backend, most, dims):
    manifest = dataclasses.replace(
        PLAIN,
        inputs=(Tensor("x", "uint8", ("batch", 2)),),
        outputs=(Tensor("y", "bool", shape),),
        dims={"batch": sizes, "length": Range(1, (4,), 9)},
    )
    config = parsed(triton.config(manifest, "batch"))
    assert (config.backend, config.max_batch_size, tensors(config)[1]) == (backend, most, ("y", "TYPE_BOOL", dims))
    assert config.output[0].HasField("reshape") == (shape == ("batch",))


@given(st.text(min_size=1), st.sampled_from(["float32", "float16", "int8", "uint8", "int32", "int64", "bool"]))
def test_any_name_stays_one_name(name, dtype):
    config = parsed(triton.config(dataclasses.replace(PLAIN, inputs=(Tensor(name, dtype, (1,)),)), None))
    assert [tensor.name for tensor in config.input] == [name]
