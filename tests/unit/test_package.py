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


@pytest.mark.parametrize(("path", "gpus"), [("onnx", []), ("torch-tensorrt", [0])])
def test_a_model_that_runs_only_on_the_first_gpu_is_loaded_only_there(path, gpus):
    (group,) = parsed(triton.config(dataclasses.replace(PLAIN, path=path), None)).instance_group
    assert list(group.gpus) == gpus


@pytest.mark.parametrize("count", [1, 3])
def test_several_profiles_do_not_each_get_the_largest_scratch(count):
    config = parsed(triton.config(dataclasses.replace(PLAIN, profiles=PLAIN.profiles[-1:] * count), None))
    chosen = {name: value.string_value for name, value in config.parameters.items()}
    assert chosen == ({"execution_context_allocation_strategy": "ON_PROFILE_CHANGE"} if count > 1 else {})
