"""Models whose outputs are fed back, and models that are several engines."""

import json

import numpy as np
import pytest
from support import GOOD, assert_close, dense, graph, normal, stages_run

from pipeline.errors import PipelineError
from pipeline.runtime import Engine, EngineError, InputError

SUM = "(float[batch, 4] x, float[batch, 4] h) => (float[batch, 4] y, float[batch, 4] next) { %s }"
CACHE = """(float[1, 4] x, float[past, 4] keys) => (float[1, 4] y, float[total, 4] grown) {
    grown = Concat<axis=0>(keys, x) y = ReduceMean<axes=[0]>(grown) }"""


def recurrent(project, **model):
    cell = graph(SUM % "m = MatMul(h, w) s = Add(m, x) next = Tanh(s) y = Neg(next)", w=normal(4, 4) / 3)
    project.single(
        "onnx", cell, {"x": normal(4, 4)}, **{"state": {"h": "next"}, "dims": {"batch": {"max": 4}}, **model}
    )


@pytest.mark.engine_or_graph
def test_each_caller_has_a_state_of_its_own(project, loadable):
    recurrent(project)
    assert project.entry()["status"] == GOOD
    with Engine.load(project.engine_folder()) as engine:
        sessions, states = [engine.session(), engine.session()], [np.zeros((1, 4)), np.zeros((3, 4))]
        for step in range(24):
            own = step % 2
            x = normal(len(states[own]), 4, seed=step)
            states[own] = np.tanh(states[own] @ normal(4, 4) / 3 + x)
            (y,) = sessions[own]({"x": x}).values()
            assert_close(y, -states[own])
        with pytest.raises(InputError):
            sessions[1]({"x": normal(3, 5)})
        assert_close(sessions[1]({"x": x})["y"], -np.tanh(states[1] @ normal(4, 4) / 3 + x))  # a bad call loses nothing
        assert_close(sessions[1]({"x": x, "h": x})["y"], -np.tanh(x @ normal(4, 4) / 3 + x))
        sessions[0].reset()
        assert_close(sessions[0]({"x": x})["y"], -np.tanh(x))


@pytest.mark.engine_or_graph
def test_a_cache_may_grow_from_nothing(project, loadable):
    settings = {"state": {"keys": "grown"}, "dims": {"past": {"min": 0, "opt": 4, "max": 15}}}
    project.single("onnx", graph(CACHE), {"x": normal(1, 4), "keys": normal(2, 4)}, **settings)
    assert project.entry()["status"] == GOOD
    with Engine.load(project.engine_folder()) as engine:
        session, xs = engine.session(), normal(16, 1, 4)
        for count, x in enumerate(xs, 1):
            assert_close(session({"x": x})["y"], xs[:count].mean(axis=0))
        with pytest.raises(InputError, match="past"):
            session({"x": x})


def test_errors_that_add_up_over_the_steps_fail_an_engine(project):
    """fp16 cannot add a small number to a large sum, though each single step is near enough."""
    project.write(
        "models/steps.py",
        """
        import numpy as np
        def feeds():
            yield {"x": np.full((1, 4), 0.4, "f"), "h": np.array([[1100, 1200, 1300, 1400]], "f")}
            yield from [{"x": np.full((1, 4), 0.4, "f")}] * 150
        """,
    )
    engine = {"precision": "fp16", "repair": False, "validate": {"max_variation_error": False}}
    model = graph(SUM % "next = Add(h, x) y = Neg(next)")
    project.single("onnx", model, engine=engine, data="models/steps.py:feeds", state={"h": "next"})
    entry = project.entry()
    assert entry["status"] == "failed" and "on step 151 of a sequence" in entry["reason"]
    engine["validate"]["min_agreement"] = 0.99
    project.single("onnx", model, engine=engine, data="models/steps.py:feeds", state={"h": "next"})
    assert project.entry()["status"] == "failed"
    engine |= {"repair": "cpu", "search": {"min_share": 0}}
    project.single("onnx", model, engine=engine, data="models/steps.py:feeds", state={"h": "next"})
    assert project.entry()["status"] == GOOD


def test_an_output_that_stops_following_the_steps_fails(project):
    project.write(
        "models/steps.py",
        "import numpy as np\ndef feeds(): return ({'x': np.float32([[n % 7 - 3] * 4])} for n in range(40))",
    )
    body = "s = Add(h, x) next = Tanh(s) small = Mul(next, gain) y = Add(small, offset)"
    model = graph(SUM % body, gain=np.float32(0.02), offset=np.float32(100))
    engine = {"precision": "fp16", "repair": False}
    project.single("onnx", model, engine=engine, data="models/steps.py:feeds", state={"h": "next"}, dims={"batch": 1})
    assert project.entry()["failed_checks"] == ["variation"]


def test_a_tolerance_that_needs_labels_is_refused_with_state(project):
    recurrent(project, engine={"validate": {"min_accuracy": 0.5}})
    with pytest.raises(PipelineError, match="min_accuracy: the steps of a model with state have no labels"):
        project.update()


def test_a_wrong_name_in_state_is_refused_with_its_line(project):
    recurrent(project, state={"h": "nxet"})
    with pytest.raises(PipelineError, match=r"params.yaml:\d+: models.m.state.h: the model has no output 'nxet'.*next"):
        project.update()


def two_parts(project, second=None, **engine):
    project.write("models/first.onnx", dense())
    project.write("models/second.onnx", second or dense(normal(8, 4, seed=1)))
    project.write("models/data.npz", {"x": normal(6, 8)})
    parts = {name: {"source": f"models/{name}.onnx"} for name in ("first", "second")}
    model = {"framework": "onnx", "data": "models/data.npz", "parts": parts}
    project.configure(models={"m": model}, engines={"e": {"model": "m", **engine}}, package={"allow_unverified": True})


def test_parts_are_versioned_and_packaged_as_one(project):
    two_parts(project)
    project.with_dvc().repro()
    assert {name: e["status"] for name, e in project.metrics["engines"].items()} == {"e/first": GOOD, "e/second": GOOD}
    assert json.loads((project.root / "artifacts/package/package.json").read_text())["models"].keys() == {
        "m-first",
        "m-second",
    }
    assert "Everything is current" in project.command("status")
    with pytest.raises(EngineError, match="holds several engines: first, second"):
        Engine.load(project.engine_folder())

    two_parts(project, dense(normal(8, 4, seed=2)))
    pending = project.command("status", ok=False)
    assert "save m/second: models/second.onnx changed" in pending and "first" not in pending
    project.update("save", "m/first")
    assert "save@m" in stages_run(project.repro("--dry", "--single-item", "save@m"))
    assert project.update("build", "e") >= {"build@e/second"} and not project.update("build", "e/first")

    project.single("onnx", dense(), {"x": normal(6, 8)})
    assert project.entry()["status"] == GOOD and list(project.metrics["engines"]) == ["e"]
    assert (project.root / "artifacts/removed/engines/e/first/manifest.json").exists()
    assert not list(project.root.glob("stages/*/*/*.json"))


def test_one_part_that_fails_stops_the_gate(project):
    overflowing = graph(
        "(float[batch, 8] x) => (float[batch, 4] y) { y = MatMul(x, w) }", w=6e4 * normal(8, 4).clip(-1, 1)
    )
    two_parts(project, overflowing, precision="fp16", repair=False)
    with pytest.raises(PipelineError, match=r"1 of 2 engines do not pass:\n  e/second: failed"):
        project.update("package")


def test_a_fault_in_a_part_names_its_line(project):
    two_parts(project)
    project.params.write_text(project.params.read_text().replace("source: models/second", "sorce: models/second"))
    with pytest.raises(PipelineError, match=r"models.m.parts.second.sorce: "):
        project.update()
