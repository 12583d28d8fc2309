"""`pipeline.optimize`, as a script or a notebook calls it."""

import itertools
import json
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import GOOD, HAS_GPU, assert_close, dense, graph, normal, shell

import pipeline
from pipeline.errors import EngineError, PipelineError, SettingsError
from pipeline.runtime import Manifest

X = normal(8, 8)
Y = np.tanh(X @ normal(8, 4))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def check(result, feed, **wanted):
    assert (result.status, result.verdict.checked_on) == (GOOD, "gpu" if HAS_GPU else "cpu"), result.reason
    assert 0 <= result.error < result.verdict.max_error
    assert [tensor.name for tensor in Manifest.load(result.folder).outputs] == list(wanted)
    if HAS_GPU:
        with result.load() as engine:
            for name, got in engine(feed).items():
                assert_close(got, wanted[name])
    else:
        with pytest.raises(EngineError, match="needs an NVIDIA GPU"):
            result.load()


@pytest.mark.engine_or_graph
def test_a_model_proto_gives_a_folder_that_inspect_takes_and_is_left_as_it_is(run):
    model = dense()
    before = model.SerializeToString()
    result = pipeline.optimize(model, [{"x": X}], precision="fp16", dims={"batch": {"max": 16}}, output_dir="out/net")
    check(result, {"x": X}, y=Y)
    assert model.SerializeToString() == before
    assert (names(), names("out/net")) == (["out"], ["manifest.json", "model.engine", "verdict.json"])
    assert pipeline.Verdict.load(result.folder / "verdict.json") == result.verdict
    found = run("inspect", "out/net", "--json")
    assert (found["name"], found["dims"]["batch"]["max"], found["provenance"]["verdict"]["status"]) == ("net", 16, GOOD)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.utils.weight_norm(torch.nn.Linear(8, 4))  # copy.deepcopy refuses this
        self.norm, self.drop = torch.nn.BatchNorm1d(4), torch.nn.Dropout()

    def forward(self, x):
        return {"y": self.drop(self.norm(self.layer(x)))}


def process_state():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    switches = torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()
    return generators, switches, Path.cwd(), dict(os.environ), tempfile.tempdir, list(sys.path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.engine_or_graph
def test_a_pytorch_model_in_training_is_converted_and_the_callers_process_is_left_as_it_was():
    net = Net().to("cuda" if torch.cuda.is_available() else "cpu").half()
    weights = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    torch.set_num_threads(3)
    before = process_state()
    result = pipeline.optimize(net, (torch.randn(4, 8) for _ in range(3)), precision="fp16", output_dir="net")
    assert process_state() == before
    assert net.training and net.drop.training and result.verdict.samples == 12
    for name, tensor in net.state_dict().items():
        assert (tensor.dtype, tensor.device) == (weights[name].dtype, weights[name].device)
        assert torch.equal(tensor, weights[name])
    check(result, {"x": X[:4]}, y=net.float().cpu().eval()(torch.from_numpy(X[:4]))["y"].detach())


@pytest.mark.engine_or_graph
def test_a_keras_model():
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((8,), name="x"), keras.layers.Dense(4, "tanh", use_bias=False, name="y")])
    model.set_weights([normal(8, 4)])
    before = process_state()
    check(pipeline.optimize(model, X, precision="fp16", output_dir="net"), {"x": X}, y=Y)
    assert process_state() == before


@pytest.mark.engine_or_graph
def test_a_script_writes_only_under_output_dir_and_the_cache(tmp_path):
    script = """
import pipeline, torch
print(pipeline.optimize(torch.nn.Linear(8, 4), torch.randn(4, 8), precision="fp16", output_dir="net").status)"""
    for name in ("home", "temp", "work"):
        (tmp_path / name).mkdir()
    places = {"HOME": "home", "TMPDIR": "temp", "TRT_PIPELINE_CACHE": "cache", "CUDA_CACHE_PATH": "cache/driver"}
    environment = {variable: str(tmp_path / name) for variable, name in places.items()}
    assert shell(sys.executable, "-c", script, cwd=tmp_path / "work", **environment).split()[-1] == GOOD
    assert (names("home"), names("temp"), names("work")) == ([], [], ["net"])
    assert {file.relative_to(tmp_path / "cache").parts[0] for file in tmp_path.glob("cache/**/*.onnx")} == {"steps"}


def test_a_function_a_loader_that_refills_its_buffer_and_an_endless_stream_are_samples():
    def refilling():
        buffer = np.empty((4, 8), np.float32)
        for buffer[:] in (X[:4], X[4:]):
            yield {"x": buffer, "ids": [object()] * 4}

    endless = itertools.cycle([X[:4], X[4:]])
    results = [pipeline.optimize(dense(), s, max_samples=8) for s in ([X[:4], X[4:]], refilling, endless)]
    assert len({result.verdict.hashes["data"] for result in results}) == 1 and results[0].verdict.samples == 8


def test_a_classifiers_loader_gives_its_labels_too():
    pairs = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y.argmax(1)))
    verdict = pipeline.optimize(dense(), torch.utils.data.DataLoader(pairs, 4, shuffle=True)).verdict
    assert (verdict.samples, verdict.source_accuracy) == (8, 1)


def test_a_missed_tolerance_is_a_verdict_and_compare_may_be_a_function():
    result = pipeline.optimize(dense(), X, validate={"compare": lambda outputs, reference: 0.5}, output_dir="net")
    assert (result.status, result.error) == ("failed", 0.5) and "above max_error" in result.reason
    assert Manifest.load("net").provenance["verdict"]["status"] == "failed"


@pytest.mark.engine_or_graph
def test_preprocess_and_a_function_in_a_file_work_as_in_a_project():
    onnx.save(graph("(float[batch, 3, 2, 2] x) => (float[batch, 3, 2, 2] y) { y = Tanh(x) }"), "m.onnx")
    Path("mine.py").write_text("import onnx\ndef build(file): return onnx.load(file)")
    pixels = np.random.default_rng(0).integers(0, 256, (4, 2, 2, 3), np.uint8)
    x = np.float32(pixels.transpose(0, 3, 1, 2) / 255)
    result = pipeline.optimize("mine.py:build", x, framework="onnx", args=["m.onnx"], preprocess={"scale": 1 / 255})
    check(result, {"x": pixels}, y=np.tanh(x))
    assert names() == ["m.onnx", "mine.py"]


def test_output_dir_keeps_the_users_files_and_after_an_error_its_engine():
    Path("net").mkdir()
    Path("net/notes.txt").write_text("mine")
    first = pipeline.optimize(dense(), X, output_dir="net").verdict.hashes
    with pytest.raises(PipelineError, match="Det_0"):
        pipeline.optimize(graph("(float[batch, 2, 2] x) => (float[batch] y) { y = Det(x) }"), output_dir="net")
    assert Manifest.load("net").hashes == first
    assert pipeline.optimize(dense(normal(8, 4, seed=1)), X, output_dir="net").verdict.hashes != first
    assert Path("net/notes.txt").read_text() == "mine"
    Path("net/manifest.json").write_text(json.dumps({"of": "another program"}))
    with pytest.raises(SettingsError, match=r"holds manifest\.json, .*no manifest of ours"):
        pipeline.optimize(dense(), X, output_dir="net")


@pytest.mark.parametrize(
    ("model", "samples", "settings", "message"),
    [
        (dense(), X, {"precison": "fp16"}, "precison: unknown keyword. Did you mean 'precision'"),
        (dense(), X, {"precision": "fp12"}, "precision: 'fp12' is not supported"),
        (dense(), X, {"build": {"workspce": 1}}, "build.workspce: unknown key. Did you mean 'workspace'"),
        (dense(), X, {"dims": {"bach": 2}}, "dims.bach: .*Did you mean 'batch'"),
        (dense(), X, {"target": "l4"}, "target: this is for params.yaml only"),
        (dense(), X, {"exporter": "dynamo"}, "exporter: this is for torch models only"),
        (dense(), None, {"precision": "int8"}, "int8 is calibrated on real samples"),
        (dense(), [(X, Y)], {}, "feed 1 of `samples` is a tuple. Yield a dict"),
        (dense(), [], {}, "`samples` gave no samples"),
        (dense(), "gone.npz", {}, "data: gone.npz does not exist"),
        ("gone.onnx", X, {}, "gone.onnx does not exist"),
        ("mine.py:build", X, {}, r"framework: this key is missing. Add it \(torch, tensorflow, onnx, paddle\)"),
        ({"weight": X}, X, {}, "The model is a dict. Pass a torch.nn.Module"),
    ],
)
def test_wrong_arguments_are_named_and_nothing_is_written(model, samples, settings, message):
    with pytest.raises(SettingsError, match=message):
        pipeline.optimize(model, samples, output_dir="net", **settings)
    assert names() == []


@pytest.mark.slow
@pytest.mark.engine_or_graph
def test_a_hub_address_is_pinned_to_its_commit():
    ids = np.random.default_rng(0).integers(1000, 2000, (4, 12))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    result = pipeline.optimize("hf://sentence-transformers/all-MiniLM-L6-v2", feed, outputs=["last_hidden_state"])
    assert (result.status, len(result.verdict.provenance.revision)) == (GOOD, 40)


def test_the_cpu_stand_in_tells_graphs_apart_by_the_weights_beside_them(monkeypatch):
    monkeypatch.setattr("pipeline.graph.files.is_large", lambda model: True)
    text, x = "(float[batch, 32] x) => (float[batch, 32] y) { y = MatMul(x, w) }", normal(4, 32)
    weights = [normal(32, 32, seed=seed) for seed in (1, 2)]
    results = [pipeline.optimize(graph(text, w=w), {"x": x}) for w in weights]
    assert len({result.verdict.hashes["onnx"] for result in results}) == 1
    for result, w in zip(results, weights, strict=True):
        with result.load("cpu") as engine:
            assert_close(engine({"x": x})["y"], x @ w)
