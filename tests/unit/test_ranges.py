import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.dims import Dim
from pipeline.data import ranges, token_rows
from pipeline.data.interface import Interface
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Range, Tensor

TEXT = Interface(
    (Tensor("ids", "int64", ("rows", "length")),),
    "rows",
    None,
    {"rows": Range(1, (1,), 32), "length": Range(5, (9,), 20)},
    {},
    False,
)


@st.composite
def dims(draw):
    """Any consistent setting, with any of its parts left out."""
    low, step = draw(st.integers(1, 40)), draw(st.integers(1, 8))
    sizes = [low + step * i for i in range(draw(st.integers(1, 9)))]
    parts = {"min": low, "opt": draw(st.lists(st.sampled_from(sizes), max_size=3)), "max": sizes[-1], "step": step}
    return Dim(**{key: value for key, value in parts.items() if draw(st.booleans())})


@given(dims(), dims())
def test_ranges_keep_what_is_given_and_hold_every_checked_shape(rows, length):
    found = ranges.resolve(TEXT, {"batch": rows, "length": length})
    for given_, sizes in ((rows, found["rows"]), (length, found["length"])):
        assert (sizes.min, sizes.max, sizes.step) == (
            given_.min or sizes.min,
            given_.max or sizes.max,
            given_.step or 1,
        )
        assert set(given_.opt or sizes.opt) == set(sizes.opt)
        assert all(size in sizes for size in (sizes.min, *sizes.opt, sizes.max))
    points = [tuple(point.values()) for _, point in ranges.checked_points(found)]
    tuned = list(itertools.product(found["rows"].opt, found["length"].opt))
    assert len(set(points)) == len(points)
    assert {(found["rows"].min, found["length"].min), (found["rows"].max, found["length"].max), *tuned} <= set(points)
    assert all(a in found["rows"] and b in found["length"] for a, b in points)
    profiles = ranges.profiles(TEXT, found, {})
    assert [p.shapes["ids"].opt for p in profiles if p.exact] == tuned
    assert all(profiles[-1].shapes["ids"].holds(point) for point in points)


def test_an_untuned_shape_between_is_checked():
    found = ranges.resolve(TEXT, {"rows": Dim(opt=[1, 32], max=64), "length": Dim(min=8, max=40, step=8)})
    assert ranges.checked_points(found)[-1] == ("between", {"rows": 31, "length": 24})


def test_an_engine_overrides_part_of_its_models_dims():
    found = ranges.resolve(TEXT, {"rows": Dim(opt=[1, 32], max=64)}, {"batch": Dim(max=16)})
    assert found["rows"] == Range(1, (1,), 16)


def test_too_many_profiles_and_unknown_axes_are_refused():
    with pytest.raises(BadSetting, match="25 profiles, and the limit is 16"):
        ranges.resolve(TEXT, dict.fromkeys(TEXT.ranges, Dim(opt=[5, 6, 7, 8, 9])))
    with pytest.raises(BadSetting, match="Did you mean 'length'"):
        ranges.resolve(TEXT, {"lenght": Dim(max=3)})


@given(st.lists(st.integers(2, 9), min_size=1, max_size=5), st.integers(1, 7), st.integers(2, 30), st.booleans())
def test_a_made_up_batch_of_texts_is_one_that_a_tokenizer_could_give(lengths, rows, length, pads_left):
    texts = [[1, *range(10 * n + 10, 10 * n + 8 + count), 2] for n, count in enumerate([3, *lengths])]
    ids = np.array([[0] * (9 - len(own)) + own if pads_left else own + [0] * (9 - len(own)) for own in texts])
    task = {"padding": {"input_ids": 0}, "padding_side": "left" if pads_left else "right"}
    found = token_rows.batch([{"input_ids": ids, "attention_mask": (ids > 0) * 1}], task, rows, length)
    assert found["input_ids"].shape == (rows, length) and found["attention_mask"][0].all()
    assert np.array_equal(found["attention_mask"], found["input_ids"] > 0)
    for row in found["input_ids"]:
        first, *inner, last = np.trim_zeros(row, "f" if pads_left else "b").tolist()
        assert (first, last) == (1, 2) and min(inner, default=10) >= 10
        assert len(set(inner)) == min(len(inner), sum(lengths) - 2 * len(lengths) + 1)
