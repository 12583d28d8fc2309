"""Budgets in the user's terms, the search, and the ranking of engines."""

import math
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
from hypothesis import given
from hypothesis import strategies as st
from support import graph, normal

from pipeline.config.precision import Calibration, Search
from pipeline.data import holdout
from pipeline.graph import cpu, edit
from pipeline.precision import flops, layer_bisect, search
from pipeline.report import ranking
from pipeline.results import EngineMetrics

X = normal(20, 8)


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

    def time_used(self):
        return 0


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


def test_a_search_with_no_time_keeps_the_light_nodes_and_no_matmul():
    shares = {str(node): 0.0001 if node % 4 else 0.0397 for node in range(100)}
    noise = Noise({name: 0.5 if share < 0.01 else 0.1 for name, share in shares.items()})
    noise.time_used = lambda: noise.count / 4
    outcome = search.Searcher(shares, 0.5, noise, Search()).run()
    assert outcome.usage <= 0.8 and sum(map(shares.get, outcome.kept)) < 0.01 and noise.count == 5


def test_a_search_with_slow_trials_keeps_the_first_layers_before_it_looks_for_a_lead():
    shares = {str(node): 0.0001 if node % 4 else 0.0099 for node in range(400)}
    noise, asked = Noise({name: 0.3 if int(name) < 24 else 0.01 for name in shares}), []
    noise.time_used = lambda: noise.count / 2
    outcome = search.Searcher(shares, 0.5, noise, Search()).run(lead=lambda kept: asked.append(kept) or [])
    assert outcome.usage <= 0.8 and max(map(int, outcome.kept)) < 32 and not asked


def test_a_search_with_slow_trials_keeps_both_ends_where_the_first_layers_are_not_enough():
    shares = {str(node): 0.0001 if node % 4 else 0.0099 for node in range(400)}
    noise = Noise({name: 2 if name in ("4", "392") else 0.01 for name in shares})
    noise.time_used = lambda: noise.count / 4
    outcome = search.Searcher(shares, 0.5, noise, Search()).run()
    assert outcome.usage <= 0.8 and sum(map(shares.get, outcome.kept)) <= 0.08 and noise.count == 4


def test_a_search_that_runs_out_of_time_keeps_a_set_that_missed_only_the_aim():
    shares = {str(node): 0.0001 if node % 4 else 0.0397 for node in range(100)}
    noise = Noise({name: 0.5 if share < 0.01 else 0.18 for name, share in shares.items()})
    unhurried = noise.usage

    def usage(kept, give_up_at=math.inf):
        if noise.count >= 3:
            raise search.OutOfTime
        return found if (found := unhurried(kept)) <= give_up_at else math.inf

    noise.usage = usage
    outcome = search.Searcher(shares, 0.5, noise, Search()).run()
    assert math.isclose(outcome.usage, 0.9) and outcome.ending == "time limit"


def test_a_search_with_little_time_halves_the_light_nodes():
    shares = {str(node): 0.0001 if node % 4 else 0.0397 for node in range(100)}
    noise = Noise({name: 2 if name in ("57", "58") else 0.01 for name in shares})
    noise.time_used = lambda: noise.count / 9
    outcome = search.Searcher(shares, 0.5, noise, Search()).run()
    assert {"57", "58"} <= outcome.kept.keys() and len(outcome.kept) <= 5 and noise.count <= 10


def test_arithmetic_counts_multiply_adds():
    text = """(float[batch, 4, 6, 6] x) => (float[batch, 5] y) {
        c = Conv<group=2>(x, k) r = Relu(c) f = Flatten(r) y = Gemm<transB=1>(f, w) }"""
    model = ir.from_proto(graph(text, k=normal(8, 2, 3, 3), w=normal(5, 128)))
    edit.infer_types(model)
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
    def entry(precision, milliseconds, status="passed", model="m", **more):
        timings = {"batch=1": {"p50_ms": milliseconds, "device_ms": milliseconds}} if milliseconds else {}
        return EngineMetrics(
            model=model, precision=precision, status=status, timings=timings, reason="", error=0, **more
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
    assert [name for name in ranked if ranked[name].warnings] == ["c"]
    (warning,) = ranked["c"].warnings
    assert warning.startswith("It takes 2.00 times as long on the GPU as b, which is fp16.") and "too small" in warning
    sized = {
        "half": entry("fp16", None, "unverified", size_mib=2),
        "low": entry("int8", None, "unverified", size_mib=3, low_precision_share=0.3),
    }
    (warning,) = ranking.ranked(sized)["low"].warnings
    assert warning.startswith("Its file has 3 MiB, and that of half 2 MiB. Only 30% of its FLOPs are in int8")
