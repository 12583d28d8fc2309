"""`convert` and `inspect`, which need no project."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from support import GOOD, HAS_GPU, assert_close, dense, graph, normal, shell

from pipeline.project import params
from pipeline.runtime import Engine, EngineError, Manifest

PAIR = "(float[n, seq, 8] a, float[n, 8] b) => (float[n, seq, 8] y) { c = Unsqueeze(b, one) y = Add(a, c) }"
RANGE = ["--minShapes=x:1x8", "--optShapes=x:4x8", "--maxShapes=x:16x8"]


def manifest(engine="m.trt"):
    return Manifest.read(Path(f"{engine}.manifest.json"))


@pytest.mark.engine_or_graph
def test_trtexecs_flags_give_a_real_fp16_engine_with_one_profile(run):
    onnx.save(dense(), "m.onnx")
    flags = ["--memPoolSize=workspace:64", "--builderOptimizationLevel=0", "--noTF32", "--timingCacheFile=t.cache"]
    result = run("convert", "--onnx=m.onnx", "--saveEngine=out/m.trt", "--fp16", *RANGE, *flags, "--json")
    assert (result["status"], result["needs_samples"], result["low_precision_share"]) == ("unverified", True, 1)
    found = manifest("out/m.trt")
    assert found.options == {"workspace": 64 << 20, "optimization_level": 0, "tf32": False}
    assert [tuple(vars(profile.shapes["x"]).values()) for profile in found.profiles] == [((1, 8), (4, 8), (16, 8))]
    assert found.network["float16"]["matrix_multiply"] == 1
    described = run("inspect", "out/m.trt", "--json")
    assert (described["runs_here"], bool(described["layers"])) == (HAS_GPU, HAS_GPU)
    assert (described["provenance"]["source"], described["provenance"]["verdict"]["status"]) == ("m.onnx", "unverified")
    assert "x 1x8 to 16x8, tuned for 4x8" in run("inspect", "out/m.trt")
    if HAS_GPU:
        with Engine.load("out/m.trt") as engine:
            assert_close(engine({"x": normal(7, 8)})["y"], np.tanh(normal(7, 8) @ normal(8, 4)))


def test_onnx2trts_forms_as_a_real_command_and_equal_bytes_from_two_folders(run, tmp_path):
    model = dense()
    onnx.save(model, "my modèl.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    shell(sys.executable, "-m", "pipeline", "convert", "my modèl.onnx", "-o", "one/m.trt", "-b", "4", cwd=tmp_path)
    run("convert", tmp_path / "my modèl.onnx", "-o", "two/m.trt", "-t", "m.txt", "-b", "4")
    for name in ("m.trt", "m.trt.manifest.json"):
        assert Path("one", name).read_bytes() == Path("two", name).read_bytes()
    assert manifest("one/m.trt").dims["batch"].max == 4
    onnx.save(dense(), "m.onnx")
    assert run("convert", "m.onnx", "-t", "m.txt") == "Wrote m.txt.\n"
    read = text_format.Parse(Path("m.txt").read_text(), onnx.ModelProto())
    assert [node.op_type for node in read.graph.node] == ["MatMul", "Tanh"]
    assert (list(read.graph.initializer[0].dims), read.graph.initializer[0].raw_data) == ([8, 4], b"")


def test_an_engine_that_misses_its_tolerance_replaces_nothing(run):
    onnx.save(dense(), "m.onnx")
    np.savez("d.npz", x=normal(8, 8))
    Path("m.trt").write_bytes(b"yesterday's")
    command = ["convert", "m.onnx", "-o", "m.trt", "--bf16", "--data=d.npz", "--maxError=1e-5"]
    assert "--keepFailed" in run(*command, code=1)
    assert Path("m.trt").read_bytes() == b"yesterday's"
    result = run(*command, "--keepFailed", "--json", code=1)
    assert (result["status"], result["random_inputs"]) == ("failed", False)
    assert manifest().provenance["verdict"]["status"] == "failed"
    Path("m.trt").write_bytes(b"swapped")
    with pytest.raises(EngineError, match=r"does not match the hash.* delete m\.trt\.manifest\.json"):
        Engine.load("m.trt", allow_failed=True)


@pytest.mark.parametrize("location", ["model.onnx", "weights/w.bin"])
@pytest.mark.engine_or_graph
def test_external_weights_may_have_any_name_and_be_links(run, location):
    Path("weights").mkdir()
    fixed = graph("(float[1, 8] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=normal(8, 4))
    onnx.save(fixed, "net.onnx", save_as_external_data=True, location=location, size_threshold=0)
    before = Path("net.onnx").read_bytes()
    Path(location).symlink_to(Path(location).rename("blob").absolute())
    assert GOOD in run("convert", "net.onnx", "-o", "m.trt", "-b", "1", "--workspace=64", "--verbose")
    assert Path("net.onnx").read_bytes() == before
    assert run("inspect", "net.onnx", "--json")["refused"] == []


def test_a_model_that_cannot_take_random_input_is_pointed_to_data(run):
    onnx.save(graph("(float[1, 8] x) => (float[1, 8] y) { y = Log(x) }"), "m.onnx")
    assert "Give real samples with --data" in run("convert", "m.onnx", code=1)


def test_shared_axes_stay_shared_and_values_can_set_a_shape(run):
    onnx.save(graph(PAIR, one=[1]), "m.onnx")
    assert "--shapes=a:BATCHxSEQx8,b:BATCHx8" in run("convert", "m.onnx", code=2)
    ends = ["--minShapes=a:1x2x8,b:1x8", "--optShapes='a':2x4x8,b:2x8", "--maxShapes=a:3x6x8,b:3x8"]
    run("convert", "m.onnx", "-o", "m.trt", *ends)
    assert [tensor.shape for tensor in manifest().inputs] == [("batch", "seq", 8), ("batch", 8)]
    onnx.save(graph("(float[1, 1] x, int64[2] s) => (float[a, b] y) { y = Expand(x, s) }"), "m.onnx")
    run("convert", "m.onnx", "-o", "m.trt", "--minShapes=s:1x2", "--optShapes=s:2x3", "--maxShapes=s:4x5")
    assert [profile.values["s"].max for profile in manifest().profiles] == [(4, 5)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name one ONNX file"),
        (["gone.onnx"], "gone.onnx does not exist"),
        (["m.onnx", "-o", "m.onnx"], "would be overwritten"),
        (["m.onnx", "-o", "other.onnx"], "a name for a model or its samples"),
        (["m.onnx", "-o", "samples/a.npz"], "a name for a model or its samples"),
        (["m.onnx", "-o", "."], "is a folder"),
        (["m.onnx", "--shapes=z:1x8"], "no input 'z'. Choose from: x"),
        (["m.onnx", "--shapes=1x8"], "expected NAME:SIZES"),
        (["m.onnx", "--shapes=x:1x9"], "'x' is batchx8"),
        (["m.onnx", "--shapes=x:0x8"], "not on axis 0"),
        (["m.onnx", "--minShapes=x:4x8", "--maxShapes=x:2x8"], "min <= opt <= max"),
        (["m.onnx", *RANGE, "--minShapes=x:5x8"], "min <= opt <= max"),
        (["m.onnx", *RANGE, "--shapes=x:17x8"], "outside --minShapes"),
        (["m.onnx", "--fp16", "--bf16"], "one precision"),
        (["m.onnx", "--int8", "--fp16"], "`data` is --data"),
        (["m.onnx", "--memPoolSize=4096"], "expected workspace:SIZE"),
        (["m.onnx", "--memPoolSize=workspace:1K"], "build.workspace: expected at least 1MiB"),
        (["m.onnx", "--maxError=nan"], "a number above 0"),
        (["m.onnx", "--fp1"], "unrecognized arguments"),
        (["--uff=m.uff"], "dropped UFF"),
        (["--deploy=a.prototxt", "--model=a.caffemodel"], "caffe2onnx"),
    ],
)
def test_wrong_flags_get_one_message_and_write_nothing(run, arguments, message):
    onnx.save(dense(), "m.onnx")
    error = run("convert", *arguments, code=2)
    assert message in error and "params.yaml" not in error
    assert [file.name for file in Path().iterdir()] == ["m.onnx"]


def test_verbose_shows_tensorrts_log_and_convert_makes_no_project(run, monkeypatch):
    onnx.save(dense(), "m.onnx")
    monkeypatch.setattr(params, "Document", None)
    assert "[VERBOSE]" not in run("convert", "m.onnx")
    assert "[TensorRT-RTX] [VERBOSE]" in run("convert", "m.onnx", "--verbose", "--backend=rtx")
    assert "TRT_PIPELINE_VERBOSE" not in os.environ


def test_inspect_describes_a_model_and_names_all_that_tensorrt_refuses(run):
    text = "(float[batch, 2, 2] x) => (float[batch] y, float[n] z) { y = Det(x) r = Relu(x) z = Unique(r) }"
    onnx.save(graph(text), "m.onnx")
    found = run("inspect", "m.onnx", "--json")
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 2, 2]}]
    assert (found["opsets"], found["operators"]) == ({"ai.onnx": 17}, {"Det": 1, "Relu": 1, "Unique": 1})
    assert [fault.split()[0] for fault in found["refused"]] == ["Det", "Unique"]
    onnx.save(graph("(uint8[1, 2, 3] x) => (float[3, 2, 1] y) { t = Transpose(x) y = Cast<to=1>(t) }"), "m.onnx")
    assert "takes it as `trt-pipeline convert` rewrites it" in run("inspect", "m.onnx")
    onnx.save(dense(), "m.onnx")
    assert "parses this graph" in run("inspect", "m.onnx")
    (untyped := dense()).graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UNDEFINED
    onnx.save(untyped, "m.onnx")
    assert "refuses this graph" in run("inspect", "m.onnx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"text", "not a whole ONNX model"),
        ("m.uff", b"old", "dropped UFF"),
        ("m.trt", b"", "not a TensorRT engine"),
        ("m.trt", dense().SerializeToString(), "not a TensorRT engine"),
        ("m.trt", b"junk" * 99, "does not load on" if HAS_GPU else "only a GPU can read it"),
    ],
)
def test_inspect_says_what_is_wrong_with_a_file(run, name, content, message):
    Path(name).write_bytes(content)
    Path("manifest.json").write_text(json.dumps({"of": "another program"}))
    assert message in run("inspect", name, code=1)
