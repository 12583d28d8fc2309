"""Budgets in the user's terms, the search, and the ranking of engines."""

import numpy as np
import pytest
from support import graph
from unit.test_tolerances import X

from pipeline.checks.comparator import Comparator
from pipeline.config.tolerances import Tolerances
from pipeline.data.store import Reference
from pipeline.errors import PipelineError

TWO = """(float[batch, 8] x) => (float[batch, 8] scores, float[batch, 8] other, int64[batch] index) {
    scores = Identity(x) other = Neg(x) index = ArgMax<axis=1, keepdims=0>(x) }"""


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
