"""Lower precisions, budgets and repair. With a GPU these judge real engines, and without one their graphs."""

import shutil

import numpy as np
import pytest
from integration.test_precision import MLP, kept
from support import BACKEND, RELEASE, graph, normal

import pipeline
from pipeline.errors import EngineError
from pipeline.graph import upcast
from pipeline.runtime import Engine
from pipeline.workflow import host


def underflowing():
    """The second product is too small for fp16, which no range shows and no fusion hides."""
    factors = {"w0": 1e-4, "w1": 1e-4, "w2": 1e4, "w3": 1e4}
    weights = {name: normal(512, 512, seed=n) * np.float32(k / 16) for n, (name, k) in enumerate(factors.items())}
    engine = {"precision": "fp16", "dims": {"batch": 2048}, "search": {"min_share": 0.2}}
    # A weakly typed builder takes fp16 only where that is faster: on large matmuls, without TF32.
    engine["build"] = {"tf32": False, "optimization_level": 1}
    return graph(MLP.replace("32", "512"), **weights), engine


@pytest.mark.gpu
def test_repair_by_engine_scores_real_engines(project):
    model, engine = underflowing()
    project.single("onnx", model, {"x": normal(4096, 512)}, {**engine, "repair": "engine"})
    entry = project.entry()
    assert (entry["status"], entry["repair"]["scored_on"], entry["repair"]["outcome"]) == ("passed", "engine", "met")
    # Under weak typing, keeping a matmul's neighbours in fp32 can make the builder keep it there too.
    enough = {"MatMul_4", "MatMul_2"} if BACKEND.name == "tensorrt" and RELEASE < (10, 0) else {"MatMul_4"}
    assert enough & kept(entry) and entry["repair"]["error_before"] > 0.1


@pytest.mark.gpu
def test_repair_auto_goes_on_to_the_engine_when_the_cpu_has_missed_a_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(upcast, "upcast", lambda *_: None)  # ONNX Runtime then keeps a chain of fp16 nodes in float32
    model, settings = underflowing()
    result = pipeline.optimize(model, [{"x": normal(4096, 512)}], output_dir=tmp_path / "e", **settings)
    assert (result.status, result.verdict.repair.scored_on) == ("passed", "engine"), result.reason
    assert result.verdict.repair.error_before > 0.1


@pytest.mark.gpu
def test_a_mix_of_precisions_that_the_gpu_cannot_run_is_searched_again_on_engines(tmp_path, monkeypatch):
    call, refused = Engine.__call__, []

    def all_but_the_first(engine, feed):
        refused[:] = refused or [engine]
        if engine is refused[0]:
            raise EngineError("its kernels do not compile")
        return call(engine, feed)

    monkeypatch.setattr(Engine, "__call__", all_but_the_first)
    model, settings = underflowing()
    result = pipeline.optimize(model, [{"x": normal(4096, 512)}], output_dir=tmp_path / "e", **settings)
    assert (result.status, result.verdict.repair.scored_on) == ("passed", "engine"), result.reason
    assert result.verdict.repair.error_before > 0.1


@pytest.mark.gpu
def test_a_project_records_its_repair_and_a_machine_with_no_gpu_builds_the_same_graph(project, monkeypatch):
    if not BACKEND.portable:
        pytest.skip("this backend builds only on a GPU")
    monkeypatch.setattr(upcast, "upcast", lambda *_: None)
    model, engine = underflowing()
    project.single("onnx", model, {"x": normal(4096, 512)}, engine)
    on_gpu = project.entry()
    assert (on_gpu["status"], on_gpu["repair"]["scored_on"]) == ("passed", "engine"), on_gpu["reason"]
    assert (project.root / "repairs/e.json").is_file() and project.update() == set()
    monkeypatch.setattr(host.Host, "gpu", None)
    shutil.rmtree(project.root / "artifacts")
    entry = project.entry()
    assert (entry["status"], entry["hashes"]["onnx"]) == ("unverified", on_gpu["hashes"]["onnx"])
