import numpy as np
import pytest
from support import normal

from pipeline.checks import boxes
from pipeline.checks.measures import Gathered, measure, new_nonfinite
from pipeline.data.store import OutputFacts

ROWS = OutputFacts(batch_axis=0, scale=1.0)


def detector_output(seed=0):
    """[1, 84, 8400]: boxes in pixels, and scores near zero but for 20 objects."""
    random = np.random.default_rng(seed)
    output = np.concatenate([random.uniform(20, 640, (4, 8400)), random.uniform(0, 1e-3, (80, 8400))])
    output[random.integers(4, 84, 20), random.integers(0, 8400, 20)] = random.uniform(0.3, 0.95, 20)
    return output[None].astype(np.float32)


def test_the_worst_sample_counts():
    want = np.ones((100, 4))
    got = want.copy()
    got[37] *= 1.1
    assert measure(got, want, ROWS).error == pytest.approx(0.1)
    assert measure(got.T, want.T, OutputFacts(1, 1.0)).error == pytest.approx(0.1)
    assert measure(-want, want, ROWS).cosine == pytest.approx(-1)


def test_a_reference_near_zero_is_judged_against_the_outputs_usual_size():
    assert measure(np.array([[1e-4]]), np.array([[1e-9]]), ROWS).error == pytest.approx(1e-3, rel=1e-3)
    assert measure(np.array([[1e-4]]), np.zeros((1, 1)), OutputFacts(0, 0.0)).error > 1


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_zeroed_scores_do_not_hide_behind_boxes(axes):
    want, facts = detector_output(), OutputFacts(0, 80.0)
    zeroed = want.copy()
    zeroed[:, 4:] = 0
    found = measure(zeroed.transpose(axes), want.transpose(axes), facts)
    assert found.error < 1e-3
    assert found.small_error == pytest.approx(1)
    assert measure(want.astype(np.float16).transpose(axes), want.transpose(axes), facts).small_error < 1e-3


def test_one_small_column_is_judged_across_the_batch():
    want = normal(32, 5) * [300, 300, 300, 300, 1]
    assert measure(want * [1, 1, 1, 1, 0], want, ROWS).small_error == pytest.approx(1)


def test_values_that_are_small_by_chance_do_not_fail_an_honest_engine():
    logits = normal(1, 50_000)
    assert measure(logits + 2e-3 * normal(1, 50_000, seed=1), logits, ROWS).small_error == 0
    for classes in (10, 1000):  # two samples that look alike, repeated to fill a batch
        logits = np.tile(normal(1, classes) + 1e-3 * normal(2, classes), (16, 1))
        logits[:, 0] = 1e-4
        assert measure(logits + 2e-3 * normal(1, classes, seed=1), logits, ROWS).small_error < 0.1
    logits = normal(1, 1000) + 1e-4 * normal(32, 1000)
    assert measure(logits + 2e-3 * normal(1, 1000, seed=1), logits, ROWS).small_error < 0.1
    before = normal(2, 512, 7, 7) + 1.5 * normal(1, 512, 1, 1) - 1  # many channels are nearly dead
    noisy = before + 3e-3 * normal(2, 512, 7, 7, seed=1)
    assert 0 < measure(np.maximum(noisy, 0), np.maximum(before, 0), ROWS).small_error < 0.1


def test_indices_and_masks_are_right_or_wrong():
    want = np.array([[2**40, 7, 0, 0]])
    assert measure(want + np.array([1, 0, 0, 0]), want, ROWS).error == 0.5
    assert measure(np.zeros((1, 1000), bool), np.arange(1000)[None] == 3, ROWS).error == 1


def test_nan_and_new_infinities_fail_and_old_ones_do_not():
    want = np.array([[1.0, -np.inf]])
    assert new_nonfinite(want.copy(), want) is None
    assert measure(want * 1.5, want, ROWS).error == pytest.approx(0.5)
    for got in ([[np.nan, -np.inf]], [[np.inf, -np.inf]], [[1, np.inf]], [[1, 0.0]]):
        assert new_nonfinite(np.array(got), want)


def test_boxes_are_matched_after_nms():
    want = detector_output()

    def share(got, **options):
        return boxes.match({"y": got}, {"y": want}, **options)

    assert share(want.astype(np.float16)) == 0
    assert share(want[..., ::-1]) == 0
    assert share(want * (np.arange(84) < 4)[:, None]) == 1
    assert share(want + 100 * (np.arange(84) == 0)[:, None]) == 1
    assert share(np.concatenate([want[:, :4], want[:, :3:-1]], axis=1)) == 1
    assert share(want, min_score=0.99) is None
    lost = want.copy()
    lost[0, 4:, want[0, 4:].max(axis=0).argmax()] = 0
    assert share(lost) == pytest.approx(1 / 39)


def test_ties_and_thresholds_do_not_fail_an_honest_detector():
    def rows(first, second, third):
        return {"y": np.array([[[50, 50, 20, 20, 1, first], [52, 50, 20, 20, 1, second], [9, 9, 5, 5, 1, third]]])}

    assert boxes.match(rows(0.80, 0.81, 0.249), rows(0.81, 0.80, 0.251), layout="yolov5") == 0


def test_detr_outputs_are_decoded():
    want = {"logits": np.array([[[9.0, 0, 0], [0, 0, 9]]]), "pred_boxes": np.full((1, 2, 4), 0.5)}
    assert boxes.match(want, want, layout="detr") == 0
    assert boxes.match({**want, "logits": want["logits"][..., [1, 0, 2]]}, want, layout="detr") == 1


@pytest.mark.parametrize("fill", [-1e9, -1e4])
def test_a_masks_fill_value_hides_nothing(fill):
    logits, masked = normal(4, 20), normal(4, 20, seed=1) > 0
    want, facts = np.where(masked, fill, logits), OutputFacts(0, abs(fill))
    assert measure(np.where(masked, fill, -logits), want, facts).error == pytest.approx(2)
    assert measure(want * 1.001, want, facts).error < 2e-3


def test_a_small_column_is_judged_across_small_batches():
    gathered = Gathered(ROWS)
    batches = [normal(2, 5, seed=seed) * [300, 300, 300, 300, 1] for seed in range(10)]
    assert [gathered.add(want * [1, 1, 1, 1, 0], want) for want in batches][-1] == pytest.approx(1)


def test_final_boxes_are_matched_in_any_order_and_number():
    corners = np.float32([[0, 0, 10, 10], [20, 20, 40, 40], [5, 50, 9, 60], [70, 70, 80, 80]])

    def found(rows, scores=(0.9, 0.6, 0.3, 0.3), labels=(1, 2, 2, 1)):
        return {"0.boxes": corners[rows], "0.scores": np.float32(scores)[rows], "0.labels": np.int64(labels)[rows]}

    want = found([0, 1, 2])
    assert boxes.match(found([1, 2, 0]), want) == 0
    assert boxes.match(found([1, 3, 0]), want) == 2 / 6
    assert boxes.match(found([0, 1]), want) == 1 / 5
    assert boxes.match(found([0, 1]), want, min_score=0.35) == 0
    assert boxes.match(found([0, 1] * 10 + [3]), found([0, 1] * 10 + [2])) == 0  # a tie for a long list's last place
    assert boxes.match(found([0, 2]), want) == 1 / 5
    assert boxes.match(found([0, 1, 2], labels=(1, 1, 2, 1)), want) == 2 / 6
    assert boxes.match(found([0, 1, 2], scores=(0.7, 0.6, 0.3, 0.3)), want) == 2 / 6
    assert boxes.match(found([]), want) == 1
    table = np.concatenate([corners, [[0.9, 1], [0.6, 2], [0, 0], [0, 0]]], axis=1)[None]
    assert boxes.match({"y": table[:, ::-1]}, {"y": table}, layout="final") == 0


def test_rt_detrs_queries_are_matched_in_any_order():
    want = {"logits": np.array([[[3.0, -9], [-9, 2]]]), "pred_boxes": np.array([[[0.2] * 4, [0.7] * 4]])}
    assert boxes.match({name: array[:, ::-1] for name, array in want.items()}, want) == 0
    assert boxes.match({**want, "logits": want["logits"][:, ::-1]}, want) == 1


def test_every_query_of_rt_detr_needs_a_partner():
    centres = np.stack([np.arange(40) / 40, np.full(40, 0.5), np.full(40, 0.02), np.full(40, 0.02)], axis=-1)[None]
    want = {"logits": np.ones((1, 40, 2)), "pred_boxes": centres}
    for row in (0, 39):
        moved = {**want, "pred_boxes": centres + (np.arange(40) == row)[:, None] * [0, 0.3, 0, 0]}
        assert boxes.match(moved, want) == 1 / 40
