"""Every driver runs the one workflow, and `optimize` reuses what is unchanged and nothing else."""

import contextlib
import logging
import sqlite3
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import GOOD, HAS_GPU, dense, graph, normal, shell

import pipeline
from pipeline import console
from pipeline.config.tolerances import Tolerances
from pipeline.errors import SettingsError
from pipeline.files import hash_file
from pipeline.workflow import running
from pipeline.workflow.host import Host

X = normal(8, 8)
EVERY_STEP = ["save", "reference", "export", "simplify", "precision", "build", "validate"]
NET = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2

def build():
    return Net(8, 4)
"""


@pytest.fixture(autouse=True)
def with_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def steps(monkeypatch):
    """Call `optimize`, and return the steps that did work. Its result is in `steps.result`."""
    ran, real = [], running.run

    def counted(key, *others):
        ran.extend([] if key.skip else [key.stage])
        return real(key, *others)

    def call(*arguments, **settings):
        ran.clear()
        call.result = pipeline.optimize(*arguments, **settings)
        assert call.result.status == GOOD, call.result.reason
        return list(ran)

    monkeypatch.setattr(running, "run", counted)
    return call


def overflowing():
    body = "{ h = MatMul(x, w) big = Mul(h, up) small = Div(big, up) y = Tanh(small) }"
    return graph(f"(float[batch, 8] x) => (float[batch, 4] y) {body}", w=normal(8, 4), up=np.float32(6e4))


@pytest.mark.engine_or_graph
@pytest.mark.parametrize("settings", [{}, {"repair": False}])
def test_every_driver_gives_the_same_graph_and_verdict(project, run, settings):
    project.single("onnx", overflowing(), {"x": normal(32, 8)}, {"precision": "fp16", **settings})
    model, data = project.root / "models/m.onnx", project.root / "models/data.npz"
    project.update("validate")
    result = pipeline.optimize(model, data, precision="fp16", **settings)
    if not settings:
        run("convert", model, "--fp16", f"--data={data}", "-o", "m.trt")
        assert run("inspect", "m.trt", "--json")["hashes"]["onnx"] == result.verdict.hashes["onnx"]
        assert result.status == GOOD and result.verdict.fp32_nodes
    elif not HAS_GPU:  # an engine may fuse the overflow away
        assert result.status == "failed"
    theirs = pipeline.Verdict.load(project.root / "artifacts/validate/e/verdict.json")
    paths = {"provenance": True, "hashes": {"source", "settings", "engine"}}
    assert result.verdict.model_dump(exclude=paths) == theirs.model_dump(exclude=paths)
    assert hash_file(result.graph) == hash_file(project.root / "artifacts/precision/e/model.onnx")
    assert str(project.root) not in (result.folder / "manifest.json").read_text()


def test_a_model_with_random_weights_is_seeded_alike_by_each_driver(project, monkeypatch):
    project.write("models/net.py", NET)
    project.single("torch", "models/net.py:build", {"x": X})
    entry = project.entry()
    monkeypatch.chdir(project.root)
    result = pipeline.optimize("models/net.py:build", "models/data.npz", framework="torch")
    assert {**result.verdict.hashes, "engine": ""} == {**entry["hashes"], "engine": ""}


def test_only_the_steps_that_a_change_reaches_run_again(steps):
    onnx.save(dense(), "m.onnx")
    assert steps("m.onnx", X) == EVERY_STEP
    first = steps.result
    assert steps("m.onnx", X, output_dir="net") == []
    assert steps.result.verdict == first.verdict and steps.result.graph == first.graph
    assert steps("m.onnx", X, precision="fp16") == ["precision", "build", "validate"]
    assert steps("m.onnx", X, validate={"max_error": 0.004}) == ["validate"]
    assert {"reference", "validate"} <= set(steps("m.onnx", X + 1))
    assert steps.result.verdict.hashes["data"] != first.verdict.hashes["data"]
    onnx.save(dense(normal(8, 4, seed=1)), "m.onnx")
    assert steps("m.onnx", X) == EVERY_STEP
    assert steps.result.verdict.hashes["onnx"] != first.verdict.hashes["onnx"]


def test_an_edit_to_the_code_or_to_a_file_that_it_reads_is_not_missed(steps):
    def graph_after(text, scale):
        Path("net.py").write_text(text.replace("(x) * 2", "(x) * K") + "K = float(Path('k' + '.txt').read_text())")
        Path("k.txt").write_text(scale)
        return steps("net.py:build", X, framework="torch"), steps.result.verdict.hashes["onnx"]

    text = f"from pathlib import Path{NET}"
    _, first = graph_after(text, "2")
    assert graph_after(text, "2") == (["save"], first)
    assert len({first, graph_after(text, "3")[1], graph_after(text.replace("return s", "return -s"), "3")[1]}) == 3


def test_a_model_in_memory_is_exported_again_and_the_rest_is_reused_if_its_graph_is_the_same(steps):
    net = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.LeakyReLU(0.1))
    assert steps(net, X) == EVERY_STEP
    assert steps(net, X) == ["save", "reference", "export"]
    net[1].negative_slope = 0.2
    assert steps(net, X) == EVERY_STEP
    net[0].weight.data[0, 0] += 1
    assert steps(net, X) == EVERY_STEP


def test_an_edit_to_a_result_or_to_the_cache_does_not_reach_the_next_result(steps):
    onnx.save(dense(), "m.onnx")
    steps("m.onnx", X, output_dir="one")
    wanted = hash_file(steps.result.graph)
    for file in (steps.result.graph, Path("one/model.engine")):
        file.write_bytes(b"edited")
    steps("m.onnx", X, output_dir="two")
    assert hash_file(steps.result.graph) == wanted
    for engine in Path("cache/steps").glob("*/model.engine"):
        engine.write_bytes(b"damaged")
    assert hash_file(Path("two/model.engine")) == steps.result.verdict.hashes["engine"]
    assert steps("m.onnx", X, output_dir="three") == ["build", "validate"]
    assert hash_file(Path("three/model.engine")) == steps.result.verdict.hashes["engine"]


def test_the_cache_is_bounded_and_its_command_shows_and_clears_it(steps, run, monkeypatch):
    monkeypatch.setenv("TRT_PIPELINE_CACHE_LIMIT", "1MiB")
    for seed in range(4):
        steps(dense(normal(8, 4, seed=seed)), X)
    assert 0 < run("cache", "--json")["steps"]["bytes"] <= 2**20 and steps.result.graph.exists()
    Path("cache/steps/notes.txt").write_text("mine")
    after = run("cache", "clear", "--json")
    assert (after["steps"]["entries"], after["engines"]["entries"]) == (0, 4)
    assert run("cache", "clear", "--engines", "--json")["engines"]["entries"] == 0
    assert Path("cache/steps/notes.txt").exists()
    monkeypatch.setenv("TRT_PIPELINE_CACHE_LIMIT", "lots")
    with pytest.raises(SettingsError, match="TRT_PIPELINE_CACHE_LIMIT is 'lots'"):
        steps(dense(), X)


def test_called_from_python_it_prints_only_warnings(tmp_path):
    onnx.save(dense(), "m.onnx")
    np.save("x.npy", X)
    script = "import sys, pipeline; pipeline.optimize('m.onnx', *sys.argv[1:], precision='fp16')"
    assert shell(sys.executable, "-c", script, "x.npy", cwd=tmp_path) == ""
    for _ in ("when it runs", "when it is reused"):
        (line,) = shell(sys.executable, "-c", script, cwd=tmp_path).splitlines()
        assert "the inputs are random" in line


def test_its_messages_go_to_a_logger(monkeypatch):
    records = []
    monkeypatch.setattr(console._terminal, "emit", records.append)
    pipeline.optimize(dense(), X)
    assert {(record.name, record.levelno) for record in records} == {("pipeline", logging.INFO)}


def test_int8_without_its_extra_gets_the_install_command_before_any_work(project, steps, monkeypatch):
    real = Host.version
    monkeypatch.setattr(Host, "version", lambda host, name: None if name == "modelopt" else real(host, name))
    project.single("onnx", dense(), {"x": X}, {"precision": "int8"})
    with pytest.raises(SettingsError, match=r"pip install .*\[quantize\]"):
        steps(dense(), X, precision="int8")
    with pytest.raises(SettingsError, match=r"(?s)engines.e.precision.*pip install .*\[quantize\]"):
        project.update()
    assert not Path("cache/steps").exists() and not (project.root / "artifacts/save").exists()


def test_the_name_that_release_0_2_stored_for_map_still_means_it():
    assert Tolerances(metric="pipeline.checks.coco:mean_average_precision") == Tolerances(metric="coco")


def test_a_value_that_a_function_reads_where_no_trace_sees_it_is_not_missed(steps):
    code = """
import contextlib, sqlite3, torch

def build():
    with contextlib.closing(sqlite3.connect("k.db")) as base:
        return torch.nn.Hardtanh(-1, base.execute("pragma user_version").fetchone()[0])
"""
    Path("net.py").write_text(code)
    for limit in (50, 60):  # no sample reaches either
        with contextlib.closing(sqlite3.connect("k.db")) as base:
            base.execute(f"pragma user_version = {limit}")
        assert "export" in steps("net.py:build", X, framework="torch")
