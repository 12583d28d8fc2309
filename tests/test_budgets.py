"""Budgets in the user's terms, the search, and the ranking of engines."""

import math
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import graph, normal

from pipeline.checks.comparator import Comparator
from pipeline.config.precision import Calibration, Search
from pipeline.config.tolerances import Tolerances
from pipeline.data import holdout
from pipeline.data.store import Reference
from pipeline.errors import PipelineError
from pipeline.graph import cpu
from pipeline.precision import flops, layer_bisect, search
from pipeline.report import ranking
from pipeline.results import EngineMetrics

TWO = """(float[batch, 8] x) => (float[batch, 8] scores, float[batch, 8] other, int64[batch] index) {
    scores = Identity(x) other = Neg(x) index = ArgMax<axis=1, keepdims=0>(x) }"""
X = normal(20, 8)


@pytest.fixture
def comparator(project):
    """Judge a model that is exact but for `change`. Sample 0's label is not what the source model says."""
    labels = (X.argmax(1) + (np.arange(20) == 0)) % 8
    project.single("onnx", graph(TWO), {"x": X, "labels": labels}, dims={"batch": 20})
    project.update("reference")

    def judged(change, seen=(), **budget):
        def run(feed):
            x = feed["x"]
            return change({"scores": x.copy(), "other": -x, "index": x.argmax(1)})

        reference = Reference(project.root / "artifacts/reference/m")
        return Comparator(reference, Tolerances(**budget).with_defaults("fp16"), frozenset(seen)).score(run)

    return judged


def flipping(*rows, name="scores"):
    def change(outputs):
        outputs[name][list(rows)] = -outputs[name][list(rows)] - 1
        return outputs

    return change


def test_max_error_by_output(comparator):
    def change(outputs):
        return {**outputs, "other": outputs["other"] * 1.1}

    assert not comparator(change, max_error={"other": 0.11}).problems
    assert "'other' has error 0.1, above max_error 0.02" in comparator(change, max_error={"scores": 0.5}).problems[0]
    assert not comparator(change, max_error={"scores": 0.001, "*": 0.2}).problems


def test_agreement_takes_the_place_of_the_default_limit_for_its_output_alone(comparator):
    assert (found := comparator(flipping(3, 4), min_agreement=0.9)).agreement == 0.9 and not found.problems
    assert "agrees on 85.00%" in comparator(flipping(3, 4, 5), min_agreement=0.9).problems[0]
    assert "above max_error" in comparator(flipping(3), min_agreement=0.9, max_error=0.5).problems[0]
    assert "'other' has error" in comparator(flipping(3, name="other"), min_agreement=0.9).problems[0]
    assert not comparator(flipping(3, name="index"), min_agreement=0.95, top1_outputs="index").problems
    assert comparator(flipping(3, name="index"), min_agreement=1, top1_outputs="index").problems


def test_accuracy_drop_is_against_the_labels_of_unseen_samples(comparator):
    assert not comparator(flipping(0, 3), max_accuracy_drop=0.05).problems
    assert "drops by 0.1000" in comparator(flipping(3, 4), max_accuracy_drop=0.05).problems[0]
    found = comparator(flipping(3, 14), seen=range(10), max_accuracy_drop=0.05)
    assert (found.accuracy, found.source_accuracy, "drops by 0.1000" in found.problems[0]) == (0.9, 1, True)


@given(st.integers(2, 2000), st.floats(0.01, 0.99), st.integers(1, 300))
def test_some_samples_are_seen_and_some_held_out(total, share, most):
    chosen = holdout.choose(total, Calibration(share=share, max_samples=most))
    assert set() < chosen < set(range(total)) and len(chosen) <= most


class Noise:
    """Each low node adds its own independent error."""

    def __init__(self, harms):
        self._harms, self.count = harms, 0

    def usage(self, kept, give_up_at=math.inf):
        self.count += 1
        return math.hypot(0, *(harm for name, harm in self._harms.items() if name not in kept))

    worst_batch_usage = usage


@given(st.integers(20, 400), st.data())
def test_the_search_finds_the_few_harmful_nodes_in_a_bounded_number_of_trials(count, data):
    bad = data.draw(
        st.dictionaries(st.integers(0, count - 1), st.sampled_from([2, 50, math.inf]), min_size=1, max_size=2)
    )
    noise = Noise({str(node): bad.get(node, 0.01) for node in range(count)})
    outcome = search.Searcher({str(node): 1 / count for node in range(count)}, 0.5, noise, Search()).run()
    assert outcome.ending == "met" and set(map(str, bad)) <= outcome.kept.keys()
    assert len(outcome.kept) <= max(len(bad), count // 20) and noise.count <= search.MOST_TRIALS


@given(st.lists(st.tuples(st.floats(0, 3), st.integers(1, 100)), min_size=1, max_size=60), st.floats(-0.2, 1))
def test_the_search_keeps_its_allowance_and_reports_the_true_load(nodes, allowance):
    noise = Noise({str(n): harm for n, (harm, _) in enumerate(nodes)})
    shares = {str(n): cost / sum(cost for _, cost in nodes) for n, (_, cost) in enumerate(nodes)}
    outcome = search.Searcher(shares, allowance, noise, Search()).run()
    assert sum(map(shares.get, outcome.kept)) <= max(allowance, 0) + 1e-9
    assert outcome.usage == noise.usage(outcome.kept) <= noise.usage(())
    assert (outcome.ending == "met") == (outcome.usage <= 1)


def test_arithmetic_counts_multiply_adds():
    text = """(float[batch, 4, 6, 6] x) => (float[batch, 5] y) {
        c = Conv<group=2>(x, k) r = Relu(c) f = Flatten(r) y = Gemm<transB=1>(f, w) }"""
    model = ir.from_proto(graph(text, k=normal(8, 2, 3, 3), w=normal(5, 128)))
    counts = flops.count(model, {"x": normal(3, 4, 6, 6)})
    assert counts == {"Conv_0": 3 * 128 * 18, "Relu_1": 3 * 128, "Gemm_3": 3 * 5 * 128}


def test_bisect_notices_when_marking_an_output_hides_the_fault():
    """No backend gets a fusion wrong on demand, so this one is made to, unless a tensor inside it is an output."""
    text = "(float[2, 8] x) => (float[2, 8] y) { a = Neg(x) b = Exp(a) c = Sqrt(b) d = Log(c) e = Sin(d) y = Neg(e) }"

    @contextmanager
    def fusing(model):
        marked = model.graph.outputs[-1].producer().inputs[0].producer().name
        if marked not in ("Exp_1", "Sqrt_2"):
            model.graph.node("Log_3").op_type = "Abs"
        yield cpu.faithful_runner(model)

    feed, models = {"x": X[:2]}, [ir.from_proto(graph(text)) for _ in range(3)]
    want = cpu.Runner(models.pop())(feed)["y"]
    bisection = layer_bisect.Bisection(*models, fusing, feed, lambda outputs: not np.allclose(outputs["y"], want))
    found = bisection.run(["y"], 0.02, lambda probe: None)
    assert found.first.node == "Log_3"
    assert [(probe.node, probe.outcome) for probe in found.unseen] == [
        (n, "hides the fault") for n in ("Exp_1", "Sqrt_2")
    ]


def test_the_fastest_passed_engine_is_recommended_and_a_slow_low_precision_is_warned_of():
    def entry(precision, milliseconds, status="passed", model="m", deploy=False):
        timings = {"batch=1": {"p50_ms": milliseconds, "device_ms": milliseconds}} if milliseconds else {}
        return EngineMetrics(
            model=model, precision=precision, status=status, timings=timings, reason="", error=0, deploy=deploy
        )

    engines = {
        "a": entry("fp32", 3, deploy=True),
        "b": entry("fp16", 1),
        "c": entry("fp8", 2),
        "d": entry("int8", 0.5, "failed"),
        "e": entry("fp16", None, "unverified", "other"),
    }
    ranked = ranking.ranked(engines)
    assert [name for name in ranked if ranked[name].recommended] == ["b"] and ranked["a"].deploy
    assert {name: e.warnings for name, e in ranked.items() if e.warnings} == {
        "c": ["It takes 2.00 times as long on the GPU as b, which is fp16."]
    }


def test_a_top1_budget_excuses_neither_other_shapes_nor_mixing_samples(project):
    project.single("onnx", graph(TWO), {"x": X}, dims={"batch": {"max": 40}})
    project.update("reference")
    comparator = Comparator(
        Reference(project.root / "artifacts/reference/m"), Tolerances(min_agreement=0.9).with_defaults("int8")
    )

    def run(scores):
        return lambda feed: {"scores": scores(feed["x"]), "other": -feed["x"], "index": feed["x"].argmax(1)}

    assert not comparator(run(lambda x: 2 * x)).problems
    assert "on the max shape" in comparator(run(lambda x: -x if len(x) == 40 else x)).problems[0]
    assert comparator(run(lambda x: x * (2 if len(x) > 1 else 1))).batch_independent is False


def test_a_top1_budget_always_measures_something(comparator, project):
    assert "agrees on 85.00%" in comparator(flipping(3, 4, 5), seen=range(20), min_agreement=0.9).problems[0]
    for shift, message in ((8, "8 classes. Number them from 0"), (0, "no engine could miss this")):
        feed = {"x": X, "labels": X.argmin(1) + shift}
        project.single("onnx", graph(TWO), feed, {"validate": {"max_accuracy_drop": 0.01}})
        with pytest.raises(PipelineError, match=message):
            project.update()
