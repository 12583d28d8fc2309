"""Lower precisions, budgets and repair. With a GPU these judge real engines, and without one their graphs."""

import contextlib
import json
import os
import re
import sys
import types

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from rich.progress import Progress
from support import GOOD, HAS_GPU, REPOSITORY, RTX, dense, graph, normal

from integration.test_hazards import NORM
from pipeline.checks.comparator import Comparator
from pipeline.config.precision import Calibration, PrecisionSettings
from pipeline.config.tolerances import Tolerances
from pipeline.data import holdout
from pipeline.data.store import Reference
from pipeline.errors import BuildError, EngineError, PipelineError
from pipeline.graph import cpu
from pipeline.precision import conversion, overflow, quantize, repair
from pipeline.runtime import Engine
from pipeline.runtime.manifest import Gpu
from pipeline.workflow import host

X = normal(64, 32)
WEIGHTS = {f"w{n}": normal(32, 32, seed=n) / np.float32(6) for n in range(4)}
MLP = """(float[batch, 32] x) => (float[batch, 32] y) {
    a = MatMul(x, w0) b = Relu(a) c = MatMul(b, w1) d = Relu(c) e = MatMul(d, w2) f = Relu(e) y = MatMul(f, w3) }"""
# Adding 4000 leaves fp16 no digits for the fraction, though no value comes near its range.
CANCELLING = """(float[batch, 32] x) => (float[batch, 32] y) {
    a = MatMul(x, w0) b = Tanh(a) c = MatMul(b, w1) up = Add(c, big) d = Abs(up) down = Sub(d, big)
    e = MatMul(down, w2) f = Tanh(e) y = MatMul(f, w3) }"""


def cancelling(project, **engine):
    project.single(
        "onnx", graph(CANCELLING, big=np.float32(4000), **WEIGHTS), {"x": X}, {"precision": "fp16", **engine}
    )


def kept(entry, higher="fp32"):
    return {node["name"] for node in entry[f"{higher}_nodes"]}


def given_graph(project):
    return project.root / "artifacts/precision/e/model.onnx"


def converted(project):
    """Return what the precision stage recorded, for an engine that need not build or run here."""
    project.update("precision")
    return json.loads(given_graph(project).with_name("precision.json").read_text())


@pytest.mark.parametrize(("dtype", "digits"), [(ir.DataType.FLOAT16, 11), (ir.DataType.BFLOAT16, 8)])
def test_the_cpu_check_rounds_each_tensor_for_real(dtype, digits):
    text = f"""(float[2] x) => (float[2] y) {{
        h = Cast<to={int(dtype)}>(x) up = Add(h, k) d = Sub(up, k) y = Cast<to=1>(d) }}"""
    model = graph(text, k=np.array(2**digits, dtype.numpy()))
    assert cpu.faithful_runner(ir.from_proto(model))({"x": np.float32([0.5, 2])})["y"].tolist() == [0, 2]


@pytest.mark.engine_or_graph
def test_bf16_has_the_range_that_fp16_lacks(project):
    x = 300 * X[:4]
    project.single(
        "onnx",
        graph(NORM, two=np.float32(2), eps=np.float32(1e-5)),
        {"x": x},
        {"precision": "BFloat16", "repair": False},
    )
    entry = project.entry()
    assert (entry["status"], entry["fp32_nodes"], entry["low_precision_share"]) == (GOOD, [], 1)
    assert 1e-3 < entry["error"] < 2e-2


@pytest.mark.engine_or_graph
def test_the_overflowing_norm_fails_with_all_nodes_in_fp16_and_says_how_little_is_left_when_repaired(project):
    model, feed = graph(NORM, two=np.float32(2), eps=np.float32(1e-5)), {"x": 300 * X[:4]}
    project.single("onnx", model, feed, {"precision": "fp16", "repair": False})
    assert (project.entry()["status"], project.entry()["fp32_nodes"]) == ("failed", [])
    project.single("onnx", model, feed, {"precision": "fp16"})
    entry = project.entry()
    assert entry["status"] == GOOD and "of the FLOPs are in fp16; the rest are in higher" in entry["warnings"][0]


@pytest.mark.engine_or_graph
def test_repair_finds_the_nodes_that_ranges_cannot(project):
    cancelling(project, repair=False)
    assert converted(project)["fp32_nodes"] == []
    cancelling(project)
    entry = project.entry()
    assert (entry["status"], kept(entry)) == (GOOD, {"Add_3", "Abs_4", "Sub_5"})
    assert "its group of nodes alone uses" in entry["fp32_nodes"][0]["reason"]
    assert entry["low_precision_share"] == pytest.approx(1 - 3 / (4 * 32 + 5), abs=1e-4)
    assert entry["repair"]["error_before"] > 0.3 and entry["repair"]["best_error"] < 0.005
    assert (entry["samples"], entry["held_out_samples"]) == (64, 32)
    first = given_graph(project).read_bytes()
    given_graph(project).unlink()
    project.update("precision")
    assert given_graph(project).read_bytes() == first


def test_a_budget_that_needs_most_of_the_model_in_fp32_fails_with_the_best_error(project):
    engine = {"precision": "bf16", "validate": {"max_error": 0.002}}
    project.single("onnx", graph(MLP, **WEIGHTS), {"x": X}, engine)
    entry = project.entry()
    assert (entry["status"], entry["repair"]["outcome"]) == ("failed", "missed")
    assert f"best was error {entry['repair']['best_error']:.3g}" in entry["reason"] and "min_share" in entry["reason"]
    assert entry["repair"]["best_error"] <= entry["repair"]["error_before"] and entry["low_precision_share"] >= 0.5
    project.single("onnx", graph(MLP, **WEIGHTS), {"x": X}, {**engine, "search": {"min_share": 0}})
    record = converted(project)
    assert record["repair"]["outcome"] == "met" and "the rest are in higher precision" in record["warnings"][0]


def test_batches_that_are_right_from_the_start_are_run_only_by_the_first_trial_and_the_last(project, monkeypatch):
    x, runs, on_cpu = X.copy(), [], repair.on_cpu
    x[min(holdout.choose(64, Calibration())), 0] = 4000

    @contextlib.contextmanager
    def counted(model):
        runs.append([])
        with on_cpu(model) as run:
            yield lambda feed: runs[-1].append(feed["x"].max() == 4000) or run(feed)

    monkeypatch.setattr(repair, "on_cpu", counted)
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        big = Gather<axis=1>(x, first) up = Add(x, big) z = Sub(up, big) y = Tanh(z) }"""
    engine = {"precision": "fp16", "repair": "cpu", "search": {"min_share": 0}}
    project.single("onnx", graph(text, first=np.int64([0])), {"x": x}, engine)
    assert converted(project)["repair"]["outcome"] == "met"
    first, *trials, last = runs
    assert last == [False] * first.count(False) != [] and trials and all(map(all, trials))


def test_repair_stops_at_its_time_limit_and_says_so(project):
    cancelling(project, search={"time_limit": 1e-6})
    record = converted(project)
    assert (record["repair"]["outcome"], record["repair"]["trials"]) == ("time limit", 1)
    assert "search.time_limit" in record["warnings"][0]


def test_a_held_out_sample_that_fails_is_repaired_with_and_is_held_out_no_more(project, monkeypatch):
    monkeypatch.setattr(host.Host, "gpu", None)  # an engine fuses the two sums, and so is right
    x = X.copy()
    x[outlier := min(set(range(64)) - holdout.choose(64, Calibration())), 0] = 4000
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        big = Gather<axis=1>(x, first) up = Add(x, big) z = Sub(up, big) y = Tanh(z) }"""
    project.single("onnx", graph(text, first=np.int64([0])), {"x": x}, {"precision": "fp16"})
    assert converted(project)["repair"]["lifted_nodes"] == 0
    entry = project.entry()
    assert (entry["status"], entry["checked_on"], "search.min_share" in entry["reason"]) == ("failed", "cpu", True)
    engine = {"precision": "fp16", "search": {"min_share": 0}}
    project.single("onnx", graph(text, first=np.int64([0])), {"x": x}, engine)
    entry = project.entry()
    assert (entry["status"], entry["repair"]["outcome"], entry["held_out_samples"]) == ("unverified", "met", 63)
    assert conversion.Choices.load(project.root / "artifacts/validate/e/repaired/choices.json").seen == [outlier]


@pytest.mark.parametrize(
    "pins", [{"nodes": ["Add_3", "Abs_4", "Sub_5"]}, {"patterns": "_[3-5]$"}, {"op_types": ["Add", "Abs", "Sub"]}]
)
@pytest.mark.engine_or_graph
def test_pinned_nodes_stay_in_fp32_without_repair(project, pins):
    cancelling(project, repair=False, keep_fp32=pins)
    entry = project.entry()
    assert (entry["status"], kept(entry)) == (GOOD, {"Add_3", "Abs_4", "Sub_5"})
    assert all(f"keep_fp32.{next(iter(pins))}" in node["reason"] for node in entry["fp32_nodes"])


def test_a_pinned_node_gets_its_weights_back_unrounded(project):
    project.single(
        "onnx", dense(), {"x": X[:, :8]}, {"precision": "bf16", "keep_fp32": {"op_types": ["MatMul", "Tanh"]}}
    )
    converted(project)
    got = cpu.faithful_runner(given_graph(project))({"x": X[:4, :8]})["y"]
    np.testing.assert_allclose(got, np.tanh(X[:4, :8] @ normal(8, 4)), atol=1e-5)


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"keep_fp32": {"nodes": "Add_4"}}, r"params.yaml:\d+: engines.e.keep_fp32.nodes: .*Did you mean 'Add_3'"),
        ({"keep_fp32": {"patterns": "*norm"}}, r"keep_fp32.patterns.*no regular expression"),
        ({"validate": {"max_error": {"yy": 0.1}}}, r"validate.max_error.yy: .*Did you mean 'y'"),
        ({"validate": {"max_error": {"y": -1}}}, r"validate.max_error.y: expected greater than 0"),
        ({"validate": {"max_accuracy_drop": 0.01}}, r"max_accuracy_drop: the data has no `labels`"),
        ({"validate": {"min_agreement": 99}}, r"min_agreement: expected less than or equal to 1"),
        ({"validate": {"min_agreement": 1, "top1_axis": 0}}, r"top1_axis: axis 0 of 'y' .* holds no classes"),
    ],
)
def test_a_wrong_pin_or_budget_is_refused(project, engine, message):
    cancelling(project, **engine)
    with pytest.raises(PipelineError, match=message):
        project.update()


@pytest.mark.parametrize(("precision", "method"), [("int8", "max"), ("int8", "entropy"), ("fp8", "max")])
def test_quantized_graphs_are_calibrated_on_the_seen_samples_alone(project, precision, method):
    x, seen = X.copy(), holdout.choose(64, Calibration())
    x[min(set(range(64)) - seen)] *= 100
    engine = {"precision": precision, "repair": False, "calibration": {"method": method}}
    project.single("onnx", graph(MLP, **WEIGHTS), {"x": x}, engine)
    assert converted(project)["low_precision_share"] > 0.95
    model = ir.load(given_graph(project))
    assert quantize.own_precision(model) == precision
    scale = (
        model.graph.node("x_QuantizeLinear").inputs[1].const_value.numpy().item()
        * 127
        * (1 if precision == "int8" else 127 / 448)
    )
    peak = np.abs(x[sorted(seen)]).max()
    assert scale == pytest.approx(peak, rel=2e-3) if method == "max" else peak / 3 < scale <= 1.01 * peak
    entry = project.entry()
    assert (entry["status"], entry["held_out_samples"]) == ("failed", 32), "the outlier is clipped"


def test_int8_repair_takes_the_sensitive_product_back_to_fp16(project):
    """One huge channel leaves int8 no steps for the others, and the next layer reads only those."""
    weights = {name: weight.copy() for name, weight in WEIGHTS.items()}
    weights["w1"][:, 0] *= 200
    weights["w2"][0] = 0
    project.single("onnx", graph(MLP, **weights), {"x": X}, {"precision": "int8"})
    record = converted(project)
    assert (kept(record, "fp16"), record["repair"]["outcome"]) == ({"MatMul_4"}, "met")
    assert record["repair"]["error_before"] > 0.5 and record["low_precision_share"] == pytest.approx(0.73, abs=0.01)


def test_calibration_does_not_parse_the_graph_with_an_installed_tensorrt(project):
    """ModelOpt would, and then takes the operators that are plugins there for custom ones that the CPU lacks."""
    project.write("site/tensorrt.py", "raise SystemExit('TensorRT was imported')")
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        a = MatMul(x, w0) order = ArgMax<axis=1>(a) mean = ReduceMean<axes=[1]>(a)
        b = ScatterElements<axis=1>(a, order, mean) y = MatMul(b, w1) }"""
    model = graph(text, w0=WEIGHTS["w0"], w1=WEIGHTS["w1"])
    project.single("onnx", model, {"x": X}, {"precision": "int8", "backend": "rtx", "repair": False})
    project.stage("precision", PYTHONPATH=os.pathsep.join([str(project.root / "site"), *sys.path]))
    nodes = onnx.load(project.root / "artifacts/precision/e/model.onnx").graph.node
    assert {"QuantizeLinear", "ScatterElements"} <= {node.op_type for node in nodes}


def test_a_dead_channel_gets_a_scale_that_fp16_can_divide_by(project):
    weights = {**WEIGHTS, "w1": WEIGHTS["w1"] * np.float32(np.arange(32) > 0).clip(1e-9)}
    project.single("onnx", graph(MLP, **weights), {"x": X}, {"precision": "int8", "repair": False})
    converted(project)
    scales = [
        onnx.numpy_helper.to_array(t) for t in onnx.load(given_graph(project)).graph.initializer if "scale" in t.name
    ]
    assert len(scales) >= 8 and all(np.isfinite(1 / scale).all() for scale in scales)


def test_a_qat_model_keeps_its_own_scales(project):
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(k, s, z) y = MatMul(d, w) }"""
    model = graph(text, s=np.float32(0.0312345), z=np.int8(0), k=np.int8(normal(32, 32) * 30))
    project.single("onnx", model, {"x": X}, {"precision": "int8"})
    record = converted(project)
    assert (record["low_precision_share"], "keeps its own int8 scales" in record["warnings"][0]) == (1, True)
    assert ir.load(given_graph(project)).graph.initializers["s"].const_value.numpy() == np.float32(0.0312345)
    project.single("onnx", model, {"x": X}, {"precision": "fp8"})
    with pytest.raises(PipelineError, match="quantized in int8 already"):
        project.update()


def test_a_precision_that_cannot_work_is_refused_before_any_stage_runs(project, monkeypatch):
    project.single("onnx", dense(), engine={"precision": "int8"})
    with pytest.raises(PipelineError, match=r"engines.e.precision: int8 is calibrated on real samples"):
        project.update()
    project.single("onnx", dense(), {"x": X[:, :8]}, {"precision": "fp8", "build": {"architectures": ["sm_86", 8.9]}})
    with pytest.raises(PipelineError, match=r"8\.6 in `build.architectures` can do fp32, fp16, bf16, int8\."):
        project.update()
    monkeypatch.setattr(host.Host, "gpu", Gpu("Tesla T4", "7.5"))
    project.single("onnx", dense(), engine={"precision": "bf16"})
    with pytest.raises(PipelineError, match=r"needs compute capability 8\.0 .* Tesla T4 can do fp32, fp16, int8\."):
        project.update()
    assert not (project.root / "artifacts/save").exists()


@pytest.mark.engine_or_graph
def test_int8_convolutions_build_or_are_refused_before_calibration(project):
    text = "(float[batch, 32, 4, 4] x) => (float[batch, 32, 4, 4] y) { y = Conv(x, k) }"
    project.single("onnx", graph(text, k=normal(32, 32, 1, 1)), {"x": normal(16, 32, 4, 4)}, {"precision": "int8"})
    if RTX >= (1, 7):
        assert project.entry()["status"] == GOOD
    else:
        with pytest.raises(PipelineError, match=r"builds no int8 convolutions; RTX 1\.7|only on a GPU"):
            project.update()


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_repair_by_engine_needs_a_gpu_or_is_skipped_if_optional(project):
    cancelling(project, repair="engine")
    with pytest.raises(PipelineError, match="scores engines on a GPU"):
        project.update()
    cancelling(project, repair="engine", optional=True)
    assert project.entry()["status"] == "skipped"


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_repair_auto_is_cpu_where_there_is_no_gpu(project):
    cancelling(project)
    assert project.entry()["repair"]["scored_on"] == "cpu"
    cancelling(project, repair="auto")
    assert project.update() == set()


def test_a_recorded_repair_is_applied_to_its_own_graph_alone(project, monkeypatch, capsys):
    monkeypatch.setattr(host.Host, "gpu", None)
    project.single("onnx", graph(MLP, **WEIGHTS), {"x": X}, {"precision": "fp16", "backend": "rtx"})
    before, node = project.entry(), "MatMul_2"
    record = {"format_version": 1, "repaired_on": "A GPU", "seen": [3], "repair": before["repair"]}
    record |= {"graph": {"onnx": before["hashes"]["onnx"]}, "lifted": {node: "it is wrong there"}}
    project.write("repairs/e.json", json.dumps(record))
    assert project.update() == {"validate@e", "benchmark@e"}
    assert (kept(entry := project.entry()), entry["held_out_samples"]) == (kept(before) | {node}, 63)
    with Engine.load(project.root / "artifacts/validate/e", "cpu") as engine:
        assert engine.manifest.hashes["onnx"] == entry["hashes"]["onnx"] != before["hashes"]["onnx"]
    project.write("repairs/e.json", json.dumps(record | {"graph": {"onnx": "0"}}))
    assert project.entry()["hashes"] == before["hashes"] and "is for another graph" in capsys.readouterr().err
    project.write("repairs/e.json", "<<<<<<< ours")
    with pytest.raises(PipelineError, match=r"repairs/e.json is damaged"):
        project.update()


def test_a_second_search_goes_on_from_the_first(project):
    """It stands in for an engine with a fault in one fp16 kernel, which no backend has on demand."""

    @contextlib.contextmanager
    def faulty(model):
        if (node := model.graph.node("Tanh_7")).inputs[0].dtype == ir.DataType.FLOAT16:
            node.op_type = "Sigmoid"
        yield cpu.faithful_runner(model)

    cancelling(project)
    on_cpu, reference = kept(converted(project)), Reference(project.root / "artifacts/reference/m")
    comparator = Comparator(reference, Tolerances().with_defaults("fp16"))
    source = ir.load(project.root / "artifacts/simplify/m/model.onnx")
    earlier = conversion.Choices.load(project.root / "artifacts/precision/e/choices.json")
    again = conversion.Conversion(source, PrecisionSettings(precision="fp16"), reference, earlier)
    again.repair_on_samples(comparator, "engine", faulty)
    found = again.result(again.graph())
    assert on_cpu and {node.name for node in found.fp32_nodes} == on_cpu | {"Tanh_7"} > on_cpu
    assert found.repair.trials < 8 and "first differs" in again.choices.lifted["Tanh_7"]
    assert (found.repair.scored_on, found.repair.outcome) == ("engine", "met")


@pytest.mark.parametrize("fault", [None, "build", "run"])
def test_a_search_from_the_start_replaces_the_first_only_if_an_engine_runs(project, fault):
    def out_of_memory(feed):
        raise EngineError("out of memory")

    @contextlib.contextmanager
    def opened(model):
        if fault == "build":
            raise BuildError("no kernel")
        yield out_of_memory if fault else cpu.faithful_runner(model)

    cancelling(project)
    needed, reference = kept(converted(project)), Reference(project.root / "artifacts/reference/m")
    earlier = conversion.Choices.load(project.root / "artifacts/precision/e/choices.json")
    earlier.lifted["Tanh_7"] = "it is in the way"
    source = ir.load(project.root / "artifacts/simplify/m/model.onnx")
    again = conversion.Conversion(source, PrecisionSettings(precision="fp16"), reference, earlier)
    assert again.repair_anew(Comparator(reference, Tolerances().with_defaults("fp16")), opened) == (not fault)
    wanted = (needed | {"Tanh_7"}, "cpu") if fault else (needed, "engine")
    assert (set(again.choices.lifted), again.choices.repair.scored_on) == wanted


def test_a_bisection_that_is_too_slow_leaves_the_time_to_the_other_remedies(project, monkeypatch):
    clock = types.SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)

    @contextlib.contextmanager
    def slow(model):
        clock.seconds += 50
        yield cpu.faithful_runner(model)

    wide = {name: normal(256, 256, seed=n) / np.float32(16) for n, name in enumerate(WEIGHTS)}
    model = graph(CANCELLING.replace("32", "256"), big=np.float32(4000), **wide)
    project.single("onnx", model, {"x": normal(16, 256)}, {"precision": "fp16"})
    converted(project)
    monkeypatch.setattr(repair, "time", clock)
    reference = Reference(project.root / "artifacts/reference/m")
    source = ir.load(project.root / "artifacts/simplify/m/model.onnx")
    again = conversion.Conversion(source, PrecisionSettings(precision="fp16"), reference)
    again.repair_on_samples(Comparator(reference, Tolerances().with_defaults("fp16")), "engine", slow)
    assert again.choices.repair.error_before > 0.02 > again.choices.repair.best_error


def test_a_trial_that_does_not_build_does_not_hide_the_first_wrong_node(project):
    project.single("onnx", graph(CANCELLING, big=np.float32(4000), **WEIGHTS), {"x": X}, {"precision": "fp16"})
    converted(project)
    reference = Reference(project.root / "artifacts/reference/m")
    source = ir.load(project.root / "artifacts/simplify/m/model.onnx")
    halved = conversion.Conversion(source, PrecisionSettings(precision="fp16"), reference)

    def variant(kept):
        if kept:
            raise BuildError("TensorRT fails on this mix.")
        return halved.graph(kept)

    comparator = Comparator(reference, Tolerances().with_defaults("fp16"))
    trials = repair.ScoredTrials(variant, repair.on_cpu, comparator, 600, Progress(disable=True), "")
    assert trials.usage(frozenset()) > 1 and (lead := trials.first_wrong(source, frozenset()))
    assert trials.usage(frozenset(lead)) == np.inf
    assert trials.first_wrong(source, frozenset()) == lead


def test_a_whole_rms_norm_and_a_residual_stream_that_grows_stay_in_fp32(project):
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        s = Pow(x, two) m = ReduceMean<axes=[-1]>(s) e = Add(m, eps) r = Sqrt(e) i = Reciprocal(r) n = Mul(x, i)
        g = Mul(gain, n) a = MatMul(g, w0) b = Add(a, gain) first = Add(x, b) c = MatMul(first, w1)
        second = Add(first, c) d = MatMul(second, huge) y = Add(second, d) }"""
    numbers = {"two": np.float32(2), "eps": np.float32(1e-5), "gain": normal(32), "huge": 3000 * WEIGHTS["w2"]}
    project.single("onnx", graph(text, **WEIGHTS, **numbers), {"x": X}, {"precision": "fp16"})
    numbers = {int(name.partition("_")[2]) for name in kept(converted(project))}
    assert numbers == {*range(7), 9, 11, 12, 13}


@pytest.mark.parametrize(("epsilon", "wanted"), [(1e-5, {"Add_2", "Div_3"}), (1e-3, set())])
def test_a_division_by_a_subnormal_epsilon_stays_in_fp32(project, epsilon, wanted):
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        a = MatMul(x, w) b = Sigmoid(a) c = Add(b, tiny) y = Div(x, c) }"""
    model = graph(text, w=WEIGHTS["w0"], tiny=np.float32(epsilon))
    project.single("onnx", model, {"x": X}, {"precision": "fp16"})
    assert kept(converted(project)) == wanted


@pytest.mark.engine_or_graph
def test_a_failure_behind_a_router_names_the_choice(project):
    text = """(float[batch, 32] x) => (float[batch, 1, 32] y) {
        scores = Add(x, big) best, chosen = TopK(scores, one) expert = Gather(w0, chosen) y = MatMul(expert, w1) }"""
    model = graph(text, big=np.float32(4000), one=np.int64([1]), w0=WEIGHTS["w0"], w1=WEIGHTS["w1"])
    project.single("onnx", model, {"x": X}, {"precision": "fp16", "repair": False})
    assert "use top-k indices (TopK node 'TopK_1')" in project.entry()["reason"]


def overflowing(project, **engine):
    """The product between the two that scale passes fp16's range, which no fusion can hide."""
    weights = {**WEIGHTS, "w1": WEIGHTS["w1"] * np.float32(6e4), "w2": WEIGHTS["w2"] / np.float32(1e3)}
    project.single("onnx", graph(MLP, **weights), {"x": 4 * X}, {"precision": "fp16", **engine})


def bisect(project, *options, **expected):
    return project.command("bisect", *options, **expected)


@pytest.mark.engine_or_graph
def test_bisect_names_the_first_wrong_layer(project):
    overflowing(project, repair=False)
    assert "Run `dvc repro` first" in bisect(project, "e", ok=False)
    assert project.entry()["status"] == "failed"
    log = bisect(project, "artifacts/engines/e", "--json")
    found = json.loads(log[log.index("{\n") :])
    assert (found["first"]["node"], found["first"]["error"]) == ("MatMul_2", None) and found["first"]["peak"] > 65504
    assert found["checked_on"] == ("gpu" if HAS_GPU else "cpu") and len(found["probes"]) <= 4
    assert 'keep_fp32: {nodes: ["MatMul_2"]}' in found["summary"]
    overflowing(project, precision="fp32")
    assert project.entry()["status"] == GOOD
    assert "nothing to find" in bisect(project, "e")


@pytest.mark.skipif(RTX < (1, 7), reason="needs an RTX release that builds int8 convolutions")
@pytest.mark.engine_or_graph
def test_the_digits_model_in_int8_holds_its_accuracy_on_held_out_samples(project):
    digits = REPOSITORY / "models/digits.py"
    engine = {"precision": "int8", "validate": {"max_accuracy_drop": 0.01, "min_agreement": 0.98}}
    project.single("torch", engine=engine, source=f"{digits}:build", data=f"{digits}:samples")
    entry = project.entry()
    assert (entry["status"], entry["held_out_samples"], entry["low_precision_share"] > 0.9) == (GOOD, 180, True)
    assert entry["source_accuracy"] > 0.96 and entry["accuracy"] >= entry["source_accuracy"] - 0.01


LOOP = """y = Loop(n, yes, a) <body = step (int64 i, bool go, float[batch, 32] s) => (bool on, float[batch, 32] t) {
    on = Identity(go) u = Add(s, a) t = Mul(u, k) }>"""
HARD = {
    "GRU": "b = Unsqueeze(a, zero) c = GRU<hidden_size=16>(b, gw, gr) d = Reshape(c, rows) y = Concat<axis=1>(d, d)",
    "STFT": "b = Unsqueeze(a, two) c = STFT<onesided=0>(b, hop, window) y = Reshape(c, wide)",
    "Loop": LOOP,
}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("operator", HARD)
@pytest.mark.engine_or_graph
def test_an_operator_that_tensorrt_has_only_in_fp32_stays_so_among_converted_nodes(project, operator, precision):
    text = f"(float[batch, 32] x) => (float[batch, 32] z) {{ a = MatMul(x, w0) {HARD[operator]} z = MatMul(y, w1) }}"
    shapes = {"zero": [0], "two": [2], "rows": [-1, 16], "wide": [-1, 32], "hop": 32, "n": 2000, "yes": True}
    weights = {"gw": normal(1, 48, 32) / 6, "gr": normal(1, 48, 16) / 4, "window": np.ones(16, np.float32)}
    constants = {**WEIGHTS, **weights, **shapes, "k": np.float32(0.5)}
    project.single("onnx", graph(text, **constants), {"x": X[:8]}, {"precision": precision, "search": {"min_share": 0}})
    entry = project.entry()
    assert (entry["status"], entry["repair"]["lifted_nodes"]) == (GOOD, 0), entry["reason"]
    assert any(name.startswith(operator) for name in kept(entry)) and not any("MatMul" in n for n in kept(entry))


def test_fp16_imports_neither_pytorch_nor_modelopt(project):
    project.single("onnx", dense(), {"x": X[:, :8]}, {"precision": "fp16"})
    log = project.stage("build", PYTHONPROFILEIMPORTTIME="1")
    # An import that is refused is listed too, so only submodules count.
    imported = set(re.findall(r"\| +(\w+)\.", log))
    assert "onnxruntime" in imported and not {"torch", "modelopt"} & imported


def test_a_recurrent_node_with_an_output_left_out_converts(project):
    text = "(float[5, batch, 8] x) => (float[1, batch, 4] h) { y, h = LSTM<hidden_size=4>(x, w, r) }"
    model = graph(text, w=normal(1, 16, 8) / 3, r=normal(1, 16, 4) / 3)
    model.graph.node[0].output[0] = ""
    project.single("onnx", model, {"x": normal(5, 4, 8)}, {"precision": "fp16"})
    assert converted(project)["low_precision_share"] == 1


def test_products_in_a_branch_are_not_passed_off_as_fp16(project):
    text = """(float[batch, 32] x, bool c) => (float[batch, 32] y) { a = Relu(x) y = If(c) <
        then_branch = t () => (float[batch, 32] p) { p = MatMul(a, w0) },
        else_branch = e () => (float[batch, 32] q) { q = MatMul(a, w1) }> }"""
    model = graph(text, w0=WEIGHTS["w0"], w1=WEIGHTS["w1"])
    project.single("onnx", model, {"x": X[:4], "c": np.True_}, {"precision": "fp16"})
    record = converted(project)
    assert record["low_precision_share"] is None and "stay in fp32" in record["warnings"][0]


@pytest.mark.engine_or_graph
def test_layers_that_underflow_are_tried_in_fp32_first(project):
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        h = MatMul(x, w) r = Relu(h) tiny = Mul(r, down) t = Tanh(tiny) back = Mul(t, up) big = Mul(back, up)
        y = MatMul(big, w) }"""
    model = graph(text, w=normal(32, 32) / 6, down=np.float32(1e-7), up=np.float32(3e3))
    project.single("onnx", model, {"x": normal(16, 32)}, {"precision": "fp16"})
    entry = project.entry()
    assert (entry["status"], entry["repair"]["trials"]) == (GOOD, 2), entry["reason"]
    assert kept(entry) > {"Mul_2", "Tanh_3"} and "underflows" in entry["fp32_nodes"][0]["reason"]


def test_a_router_stays_in_fp32_and_a_final_top_k_does_not():
    text = """(float[n, 8] x) => (float[n, 2] y, int64[n, 2] best) {
        h = MatMul(x, w) r = Relu(h) g = MatMul(r, w) p = Softmax(g) v, i = TopK(p, k)
        rows = GatherElements<axis=1>(x, i) z = MatMul(rows, u) y, best = TopK(z, k) }"""
    model = ir.from_proto(graph(text, w=normal(8, 8), u=normal(2, 8), k=np.array([2])))
    assert list(overflow.rankings(model)) == ["Relu_1", "MatMul_2", "Softmax_3", "TopK_4"]
