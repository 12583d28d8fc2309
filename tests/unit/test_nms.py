"""NMS of a fixed size against torchvision's, and the measure that an engine's detections are held to."""

import io

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from support import graph

from pipeline.config.engine import Nms
from pipeline.data.interface import Interface
from pipeline.detection import nms
from pipeline.detection.postprocess import AppendNms
from pipeline.graph import cpu, simplify, upcast
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.runtime.manifest import Tensor


def candidates(seed, count, classes=3, batch=2):
    """Return [batch, 4 + classes, count], crowded enough to overlap."""
    random = np.random.default_rng(seed)
    parts = (random.uniform(low, high, (batch, n, count)) for low, high, n in ((0, 40, 2), (5, 30, 2), (0, 1, classes)))
    return np.concatenate(list(parts), axis=1).astype(np.float32)


def both(raw, opset=17, **given):
    """Return the graph's detections, the host's, and the settings."""
    model = ir.from_proto(graph("(float[batch, a, b] x) => (float[batch, a, b] boxes) { boxes = Identity(x) }", opset))
    inputs, outputs = (Tensor("x", "float32", ("batch", "a", "b")),), (Tensor("boxes", "float32", ()),)
    interface = nms.engine_interface(Interface(inputs, "batch", None, {}, {}, False, outputs=outputs), Nms(**given))
    own = nms.settings_of(interface)
    return cpu.Runner(AppendNms(interface).apply(model).model)({"x": raw}), nms.apply({"boxes": raw}, own), own


def by_torchvision(image, own):
    rows = torch.from_numpy(image.T.copy())
    boxes, (scores, labels) = torchvision.ops.box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(dim=1)
    above = (scores > own.min_score).nonzero()[:, 0]
    best = above[scores[above].argsort(descending=True)][: own.max_candidates]
    kept = best[
        torchvision.ops.batched_nms(boxes[best], scores[best], labels[best] * (not own.class_agnostic), own.iou)
    ]
    is_cut = len(kept) > own.max_detections or len(above) > own.max_candidates
    return *(part[kept[: own.max_detections]].numpy() for part in (boxes, scores, labels)), is_cut


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    count=st.integers(1, 150),
    opset=st.sampled_from([13, 17, 21]),
    own=st.fixed_dictionaries(
        {
            "min_score": st.sampled_from([0, 0.5, 0.9, 1]),
            "iou": st.sampled_from([0, 0.3, 0.7]),
            "class_agnostic": st.booleans(),
            "max_detections": st.sampled_from([1, 8, 40]),
            "max_candidates": st.sampled_from([40, 200]),
        }
    ),
)
def test_the_graph_and_the_host_match_torchvision(seed, count, opset, own):
    *sides, own = both(raw := candidates(seed, count), opset, **own)
    for found in sides:
        for image, rows in enumerate(raw):
            boxes, scores, labels, is_cut = by_torchvision(rows, own)
            assert (found["count"][image], found["truncated"][image]) == (len(boxes), is_cut)
            for name, want in {"boxes": boxes, "scores": scores, "labels": labels}.items():
                np.testing.assert_allclose(found[name][image, : len(want)], want, atol=1e-4)
                assert not found[name][image, len(want) :].any()
    assert nms.error(*sides, own) < 1e-5


def test_a_long_chain_of_overlaps_keeps_every_second_box():
    rows = [[3 * place, 0, 10, 10, 0.99 - place / 500] for place in range(180)]
    found, _, _ = both(np.array([rows], np.float32).transpose(0, 2, 1), iou=0.5)
    assert (found["count"], found["truncated"]) == (90, False)
    assert (found["boxes"][0, :90, 0] == 6 * np.arange(90) - 5).all()


def test_yolov5_scores_are_multiplied_by_the_objectness():
    raw = np.array([[[5, 5, 4, 4, 0.5, 0.2, 0.8], [50, 5, 4, 4, 0.2, 0.9, 0.1]]], np.float32)
    for found in both(raw, layout="yolov5")[:2]:
        assert (found["count"], found["labels"][0, 0], found["scores"][0, 0]) == (1, 1, np.float32(0.4))


SCENE = [[20, 20, 20, 20, 0.9, 0], [22, 20, 20, 20, 0.899, 0], [60, 60, 20, 20, 0, 0.6], [90, 9, 8, 8, 0.251, 0]]


@pytest.mark.parametrize(
    ("row", "column", "value", "low", "high"),
    [
        pytest.param(1, 4, 0.901, 0, 0.0021, id="a near-tie picks the other box"),
        pytest.param(3, 4, 0.249, 0, 0.0011, id="a box on the threshold is lost"),
        pytest.param(2, 5, 0.1, 0.34, 0.36, id="a clear box is lost"),
        pytest.param(2, 0, 62, 0.09, 0.11, id="a box has moved"),
        pytest.param(2, 4, 0.61, 0.3, 1, id="a class is wrong"),
        pytest.param(0, 4, 0.99, 0.08, 0.1, id="a score is wrong"),
    ],
)
def test_the_error_is_the_change_that_explains_an_engines_detections(row, column, value, low, high):
    own, scene = Nms(output="y"), np.array(SCENE, np.float32)
    wanted = nms.apply({"y": scene.T[None].copy()}, own)
    scene[row, column] = value
    assert low < nms.error(nms.apply({"y": scene.T[None]}, own), wanted, own) < high


def test_an_engine_that_drops_no_overlaps_or_miscounts_has_an_error():
    own, raw = Nms(output="y"), {"y": np.array(SCENE, np.float32).T[None]}
    wanted = nms.apply(raw, own)
    assert nms.error(nms.apply(raw, Nms(output="y", iou=1)), wanted, own) > 0.1
    assert nms.error(wanted | {"count": wanted["count"] - 1}, wanted, own) > 0.2
    assert nms.error(wanted | {"count": wanted["count"] + 1}, wanted, own) > 0.2


class Padded(torch.nn.Module):
    """Filters, runs NMS, and pads its list with zeros."""

    def __init__(self, between=lambda boxes: boxes, last=lambda table, rows: table):
        super().__init__()
        self.between, self.last = between, last

    def forward(self, x):
        rows = x[0].T
        chosen = rows[:, 4] > 0.5
        corners, scores = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1)[chosen], rows[:, 4][chosen]
        kept = torchvision.ops.nms(self.between(corners), scores, 0.4)[:12]
        found = torch.cat([corners[kept], scores[kept].view(-1, 1)], 1)
        return self.last(torch.nn.functional.pad(found, (0, 0, 0, 12 - found.shape[0])), found)


def exported(module):
    torch.onnx.export(module, torch.from_numpy(candidates(0, 60, 1, 1)), file := io.BytesIO(), dynamo=False)
    simplify.prepare(model := ir.from_proto(onnx.load_from_string(file.getvalue())))
    simplify.lower(model)
    return simplify.simplified(model)


def test_a_tail_of_filter_nms_and_padding_gets_a_fixed_size():
    model = exported(Padded(lambda boxes: boxes / 64))
    before = cpu.Runner(model.clone())
    assert len(rewrite_named("fixed-nms").apply(model).changed) >= 3
    assert not {"NonZero", "NonMaxSuppression"} & {node.op_type for node in model.graph}
    after, counts = cpu.Runner(model), set()
    for seed, gain in enumerate(np.linspace(0.4, 1, 25)):
        (x := candidates(seed, 60, 1, 1))[:, 4] *= gain
        (want,), (got,) = (run({model.graph.inputs[0].name: x}).values() for run in (before, after))
        np.testing.assert_array_equal(got, want)
        counts.add(int((want[:, 4] > 0).sum()))
    assert {0, 12} < counts


def test_a_weakly_typed_build_is_told_to_keep_the_fixed_nms_in_fp32():
    model = exported(Padded())
    model.graph.inputs.append(ir.val("half", ir.DataType.FLOAT16, [1]))
    rewrite_named("fixed-nms").apply(model)
    (to_float := upcast.UpcastGraph()).apply(model)
    overlaps = {node.outputs[0].name for node in model.graph if node.op_type in ("Div", "Relu")}
    assert overlaps and overlaps <= to_float.kept


@pytest.mark.parametrize(
    "module",
    [
        pytest.param(Padded(between=lambda boxes: boxes - boxes.mean(0)), id="a mean over the rows"),
        pytest.param(Padded(last=lambda table, rows: rows), id="an output of any length"),
        pytest.param(Padded(last=lambda table, rows: table * rows.shape[0]), id="the count as a value"),
    ],
)
def test_a_tail_that_would_see_the_other_rows_is_left_alone(module):
    assert not rewrite_named("fixed-nms").apply(exported(module)).changed


def test_an_engine_must_say_when_its_list_is_cut_and_only_then():
    raw = {"y": np.array(SCENE, np.float32).T[None]}
    for own in (
        Nms(output="y"),
        Nms(output="y", max_detections=1),
        Nms(output="y", max_detections=2, max_candidates=2),
    ):
        wanted = nms.apply(raw, own)
        assert nms.error(wanted, wanted, own) < 1e-6
        assert nms.error(wanted | {"truncated": ~wanted["truncated"]}, wanted, own) > 0.3
