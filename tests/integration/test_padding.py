"""Validation finds whether padding changes a model's result, and records what the runtime may do."""

import numpy as np
import pytest
from support import GOOD, graph, normal

import pipeline
from pipeline.results import PaddingResult
from pipeline.runtime import Manifest, rows

pytestmark = pytest.mark.engine_or_graph
HEAD = "(float[batch, n, 8] x, int64[batch, n] mask) => (float[batch, n, 8] y, float[batch, 8] pooled)"
KEPT = "m = Cast<to=1>(mask) u = Unsqueeze(m, last) y = Tanh(x) kept = Mul(y, u)"
POOLINGS = {
    "masked sum": "pooled = ReduceSum<keepdims=0>(kept, along)",
    "mean": "pooled = ReduceMean<axes=[1], keepdims=0>(kept)",
    "maximum that zeros never reach": "a = Abs(x) b = Add(a, kept) pooled = ReduceMax<axes=[1], keepdims=0>(b)",
}
DIMS = {"batch": {"opt": [1, 4], "max": 4}, "n": {"min": 2, "opt": [8, 16], "max": 16}}


def feed(batch, n, seed=0):
    return {"x": normal(batch, n, 8, seed=seed), "mask": np.ones((batch, n), np.int64)}


def pooling(folder, kind):
    model = graph(f"{HEAD} {{ {KEPT} {POOLINGS[kind]} }}", last=np.array([2]), along=np.array([1]))
    result = pipeline.optimize(model, [feed(4, 5), feed(4, 12)], output_dir=folder, dims=DIMS)
    assert result.status == GOOD, result.reason
    return result


@pytest.mark.parametrize("kind", POOLINGS)
def test_only_a_model_that_ignores_its_padding_may_be_padded(tmp_path, kind):
    result = pooling(tmp_path / "e", kind)
    (axis, found), manifest = *result.verdict.padding.items(), Manifest.load(result.folder)
    assert (axis, found.same_result) == ("n", kind == "masked sum")
    assert (found.speedup is not None) == (found.same_result and GOOD == "passed")
    assert manifest.findings.padded_axes == ("n",) * found.by_default
    assert manifest.findings.independent_axis == "batch" and rows.obstacle(manifest) is None

    changes = {"padding": {"n": PaddingResult(same_result=True, by_default=True)}, "split_batches": {4: 1}}
    manifest.with_verdict(result.verdict.model_copy(update=changes)).save(tmp_path)
    assert vars(Manifest.load(tmp_path).findings) == {
        "independent_axis": "batch",
        "padded_axes": ("n",),
        "split_batches": ((4, 1),),
        "gpu_decoding": False,
    }
    failed = manifest.with_verdict(result.verdict.model_copy(update={**changes, "status": "failed"}))
    assert not failed.findings.padded_axes and "has not shown" in rows.obstacle(failed)


def test_samples_that_end_in_padding_do_not_hide_what_a_convolution_does_at_the_edge(tmp_path):
    text = """(float[batch, 2, n] x, float[batch, 1, n] mask) => (float[batch, 2] y) {
        kept = Mul(x, mask) h = Conv<pads=[1, 1]>(kept, k, b) c = Conv<pads=[1, 1]>(h, k, b) m = Mul(c, mask)
        y = ReduceSum<keepdims=0>(m, along) }"""
    model = graph(text, k=abs(normal(2, 2, 3)), b=abs(normal(2)), along=np.array([2]))
    samples = [{"x": abs(normal(4, 2, 16)), "mask": np.tile(np.arange(16) < 3, (4, 1, 1)).astype(np.float32)}]
    result = pipeline.optimize(model, samples, output_dir=tmp_path / "e", dims={"n": {"min": 6, "opt": 8, "max": 16}})
    assert (result.status, result.verdict.padding["n"].same_result) == (GOOD, False)


def test_a_compare_function_neither_excuses_nor_sees_a_padded_result(tmp_path):
    text = "(float[batch, 2, n] x) => (float[batch, 2, m] y) { y = Conv<strides=[2]>(x, k) }"
    checks = {"compare": lambda got, want: abs(got["y"] - want["y"]).max(), "max_error": 0.05}
    samples = [{"x": normal(2, 2, n)} for n in (4, 16)]
    result = pipeline.optimize(graph(text, k=normal(2, 2, 1)), samples, output_dir=tmp_path / "e", validate=checks)
    assert (result.status, result.verdict.padding["n"].same_result) == (GOOD, False)
