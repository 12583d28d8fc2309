"""`build.tune` and the benchmark stage."""

import json
import sys

import numpy as np
import onnx_ir as ir
import pytest
from support import assert_close, dense, graph, normal, shell

from pipeline.graph.rewrites.base import Rewrite
from pipeline.paths.onnx import tuning
from pipeline.runtime import Engine


@pytest.mark.gpu
def test_tuning_keeps_a_faster_candidate_only_if_it_passes(project, monkeypatch):
    """Real timings are for benchmarks, so here each trial is said to halve the time."""

    class Spoil(Rewrite):
        def rewrite(self, model):
            weight = model.graph.initializers["k"]
            weight.const_value = ir.tensor(-weight.const_value.numpy(), name="k")
            yield "k"

    times = iter([8.0, 4.0, 2.0, 3.0])
    fold, level = tuning.CANDIDATES[0], tuning.Candidate("level", options={"optimization_level": 5})
    monkeypatch.setattr(tuning, "CANDIDATES", (tuning.Candidate("wrong", Spoil()), fold, level))
    monkeypatch.setattr(tuning, "_milliseconds", lambda engine, comparator: next(times))
    x, k = normal(4, 3, 8, 8), normal(5, 3, 2, 2)
    model = graph("(float[batch, 3, 8, 8] x) => (float[batch, 5, 4, 4] y) { y = Conv<strides=[2, 2]>(x, k) }", k=k)
    project.single("onnx", model, {"x": x}, engine={"build": {"tune": True, "optimization_level": 0}})
    entry = project.expect({"x": x}, y=np.einsum("nchawb,ocab->nohw", x.reshape(4, 3, 4, 2, 4, 2), k))
    assert [trial["outcome"].partition(":")[0] for trial in entry["tuning"]] == ["kept", "fails", "kept"]


@pytest.mark.gpu
def test_a_tuned_engine_can_still_be_refitted(project, monkeypatch):
    times = iter([8.0, 4.0, 2.0])
    monkeypatch.setattr(tuning, "CANDIDATES", tuning.CANDIDATES[:1])
    monkeypatch.setattr(tuning, "_milliseconds", lambda engine, comparator: next(times))
    x, k = normal(4, 3, 8, 8), normal(5, 3, 2, 2)
    text = "(float[batch, 3, 8, 8] x) => (float[batch, 5, 4, 4] y) { y = Conv<strides=[2, 2]>(x, k) }"
    project.single("onnx", graph(text, k=k), {"x": x}, engine={"build": {"tune": True, "refit": True}})
    want = np.einsum("nchawb,ocab->nohw", x.reshape(4, 3, 4, 2, 4, 2), k)
    project.expect({"x": x}, y=want)
    with Engine.load(project.engine_folder(), weights=project.write("other.onnx", graph(text, k=-k))) as engine:
        assert_close(engine({"x": x})["y"], -want)


@pytest.mark.gpu
def test_the_benchmark_covers_each_tuned_shape_and_the_source_model(project):
    project.write("models/net.py", "import torch\ndef build(): return torch.nn.Linear(8, 4)")
    project.single("torch", "models/net.py:build", {"x": normal(8, 8)}, dims={"batch": {"opt": [1, 4]}})
    timings = project.entry()["timings"]
    assert list(timings) == ["batch=1", "batch=4"]
    for timing in timings.values():
        assert timing["p50_ms"] <= timing["p99_ms"] and "gpu_memory_mib" in timing
        assert min(timing[key] for key in ("p50_ms", "device_ms", "samples_per_s", "start_s", "speedup")) > 0
    assert json.loads((project.root / "artifacts/benchmark/e/layers.json").read_text())["batch=4"]


@pytest.mark.gpu
def test_nvtx_ranges_reach_the_library(project):
    pytest.importorskip("nvtx")
    project.single("onnx", dense())
    project.update("build")
    script = """
import numpy, nvtx
real = nvtx.annotate
nvtx.annotate = lambda name, **options: print(name) or real(name, **options)
from pipeline.runtime import Engine
Engine.load("artifacts/engines/e")({"x": numpy.ones((1, 8), "float32")})"""
    log = shell(sys.executable, "-c", script, cwd=project.root, TRT_PIPELINE_NVTX="1")
    assert log.split()[-3:] == ["upload", "compute", "download"]
