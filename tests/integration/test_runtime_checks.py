"""What the runtime decides before TensorRT sees an engine. None of it needs a GPU."""

import dataclasses
import json
import os
import shutil
import sys

import numpy as np
import pytest
from support import HAS_GPU, Project, graph, normal, shell

from pipeline.runtime import Engine, EngineError, InputError, Manifest, compatibility, kernel_cache
from pipeline.runtime.cuda import Gpu
from pipeline.runtime.manifest import BuiltFor
from pipeline.runtime.signature import Signature


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"))
    model = graph("(float[batch, n] a, float[batch, n] b) => (float[batch, n] y) { y = Sub(a, b) }")
    dims = {"batch": {"opt": [1, 4], "max": 8}, "n": {"min": 8, "opt": 16, "max": 32, "step": 8}}
    project.single("onnx", model, dims=dims, engine={"backend": "rtx"})
    project.update("build")
    return project.engine_folder()


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "engine")


def edit(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda f: (f / "model.engine").write_bytes(b"other"), "cut short or replaced"),
        (lambda f: (f / "model.engine").unlink(), "is missing. Restore it"),
        (lambda f: (f / "manifest.json").unlink(), "Give the folder of a built engine"),
        (lambda f: (f / "manifest.json").write_text("{"), "is damaged"),
        (lambda f: edit(f, format_version=99), "format version 99.*Upgrade"),
        (lambda f: edit(f, toolchain={"tensorrt_rtx": "1.0.0"}), "pip install tensorrt-rtx==1.0.0"),
    ],
)
def test_an_engine_that_cannot_run_says_why(folder, harm, message):
    harm(folder)
    with pytest.raises(EngineError, match=message):
        Engine.load(folder)


def test_a_missing_gpu_is_named(folder):
    with pytest.raises(EngineError, match="there is no device 99" if HAS_GPU else "needs an NVIDIA GPU to run"):
        Engine.load(folder, device=99)


def test_an_engine_for_one_gpu_is_refused_on_another(built):
    target = BuiltFor(compatibility.this_platform(), "NVIDIA L4", "8.9")
    manifest = dataclasses.replace(Manifest.load(built), target=target)
    with pytest.raises(EngineError, match=r"built for NVIDIA L4 .* not NVIDIA A10"):
        compatibility.check_target(manifest, Gpu("NVIDIA A10", "8.6"))
    with pytest.warns(match="may be slower or fail on NVIDIA L40"):
        compatibility.check_target(manifest, Gpu("NVIDIA L40", "8.9"))


def profile_for(folder, feed):
    manifest = Manifest.load(folder)
    signature = Signature(manifest)
    feed = signature.inputs(feed)
    return signature.profile(signature.call({t.name: signature.host_array(t, feed[t.name]) for t in manifest.inputs}))


@pytest.mark.parametrize(("shape", "profile"), [((1, 16), 0), ((4, 16), 1), ((4, 24), 2), ((8, 32), 2)])
def test_the_profile_is_chosen_by_shape(built, shape, profile):
    assert profile_for(built, {"b": normal(*shape), "a": normal(*shape)}) == profile


A = normal(2, 8)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (A, "Pass a dict"),
        ({"a": A}, "Missing input: b"),
        ({"a": A, "bb": A}, "Did you mean 'b'"),
        ({"a": A, "b": A.astype(np.float64)}, "is float64; the engine takes float32"),
        ({"a": normal(9, 8), "b": A}, r"has shape \[9, 8\].*batch 1 to 8"),
        ({"a": normal(2, 12), "b": A}, "n 8 to 32 in steps of 8"),
        ({"a": A[0], "b": A}, r"has shape \[8\]"),
        ({"a": normal(3, 8), "b": A}, "'batch' is 3 in input 'a' and 2 in 'b'"),
    ],
)
def test_a_wrong_call_gets_the_allowed_range(built, feed, message):
    with pytest.raises(InputError, match=message):
        profile_for(built, feed)


@pytest.mark.parametrize(("room", "left"), [(30, "abc"), (25, "bc"), (5, "c")])
def test_the_kernel_cache_drops_the_files_used_longest_ago(tmp_path, room, left):
    for age, name in enumerate("cba"):
        (tmp_path / f"{name}.bin").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}.bin", (1000 - age, 1000 - age))
    kernel_cache.prune(tmp_path, room)
    assert "".join(sorted(file.stem for file in tmp_path.iterdir())) == left


def test_threads_that_import_tensorrt_at_once_share_one_logger(tmp_path):
    code = "from concurrent.futures import ThreadPoolExecutor; from pipeline.runtime import trt; "
    code += "print(len({own.logger for own in ThreadPoolExecutor(4).map(trt.load, ['rtx'] * 4)}))"
    assert shell(sys.executable, "-c", code, cwd=tmp_path).split()[-1] == "1"
