"""Compare two results of an application as a whole."""

from __future__ import annotations

import copy
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from pipeline.apps import state
from pipeline.config.tolerances import Tolerances
from pipeline.errors import BadSetting
from pipeline.user import code

_MOST_FIELDS = 8  # a container with more items holds a series of like values
_SHORTEST_TOP_K, _ALL_PROBABILITY = 3, 1.01


class _Place(NamedTuple):
    path: str
    field: str  # the path without the indices of series, so that all scores share one, and all boxes another
    is_named: bool = False  # in its series, as a price may be beside a probability


_WHOLE = _Place("", "")


class _Scored(NamedTuple):
    """A list of answers that each have a `score`, such as a classifier's best labels."""

    scores: dict[tuple[Any, ...], float]

    @classmethod
    def of(cls, value: Any) -> _Scored | None:
        scores = {}
        for items in map(_items, value) if isinstance(value, list) else ():
            score = (names := dict(items or {})).pop("score", None)
            if not (
                isinstance(score, float | np.floating) and all(isinstance(n, str | Integral) for n in names.values())
            ):
                return None
            scores[tuple(names.values())] = float(score)
        return cls(scores) if scores and len(scores) == len(value) else None

    @property
    def is_a_top_k(self) -> bool:
        """Whether these can be the best of more answers: of labels that share one probability, or of ids."""
        are_ids = all(len(names) == 1 and isinstance(names[0], Integral) for names in self.scores)
        are_shares = min(self.scores.values()) >= 0 and sum(self.scores.values()) < _ALL_PROBABILITY
        return len(self.scores) >= _SHORTEST_TOP_K and (are_ids or are_shares)

    def error(self, want: _Scored) -> float:
        """In a ranking, answers that nearly tie may change places, also with one just below its end."""
        ours, theirs = self.scores, want.scores
        if list(ours) != list(theirs):
            are_ranked = all(list(own.values()) == sorted(own.values(), reverse=True) for own in (ours, theirs))
            if not are_ranked or len(ours) != len(theirs) or len(theirs.keys() - ours) > want.is_a_top_k:
                return math.inf
        sides = [(own, min(own.values())) for own in (ours, theirs)]
        got, wanted = ([own.get(key, least) for key in theirs | ours] for own, least in sides)
        largest = max(map(abs, wanted))
        return max(_error(*pair, typical=largest) for pair in zip(got, wanted, strict=True))


class _Box(NamedTuple):
    """Corners that are cut to whole pixels, so that each may round the other way."""

    corners: list[int]

    def error(self, want: _Box) -> float:
        left, top, right, bottom = want.corners
        moved = max(abs(one - other) for one, other in zip(self.corners, want.corners, strict=True))
        return max(moved - 1, 0) / max(abs(right - left), abs(bottom - top), 1)


def _items(value: Any) -> Mapping[Any, Any] | None:
    """Return what a container or an object holds."""
    if isinstance(value, Mapping | list | tuple | deque):
        return value if isinstance(value, Mapping) else dict(enumerate(value))
    is_plain = isinstance(value, Enum | str | bytes | int)
    return state.with_slots(value) or (None if is_plain else getattr(value, "__dict__", None))


def _with_a_ranking(items: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Join the zero-shot pipeline's `labels` and `scores`. Other such lists may have one answer for each input."""
    if items.keys() != {"sequence", "labels", "scores"} or not isinstance(items["sequence"], str):
        return items
    labels, scores = items["labels"], items["scores"]
    if not (isinstance(labels, list) and isinstance(scores, list) and len(labels) == len(scores)):
        return items
    ranking = [{"label": label, "score": score} for label, score in zip(labels, scores, strict=True)]
    return {**items, "labels": None, "scores": ranking} if _Scored.of(ranking) else items


def _leaves(value: Any, place: _Place = _WHOLE, holders: tuple[Any, ...] = ()) -> Iterator[tuple[_Place, Any]]:
    if isinstance(value, torch.Tensor):
        yield place, (value.float() if value.is_floating_point() else value).detach().cpu().numpy().copy()
    elif isinstance(value, np.ndarray | Image.Image):
        yield place, np.array(value)
    elif isinstance(value, float | np.floating):
        yield place, float(value)
    elif scored := _Scored.of(value):
        yield place, scored
    elif (items := _items(value)) is not None:
        if place.path.endswith("box") and list(map(type, items.values())) == [int] * 4:
            yield place, _Box(list(items.values()))
            return
        items = _with_a_ranking(items)
        has_a_name = len(items) <= _MOST_FIELDS and any(isinstance(item, str) for item in items.values())
        is_a_row = bool(holders) and isinstance(holders[-1], list)
        is_a_series = len(items) > _MOST_FIELDS or (isinstance(value, list) and not is_a_row)
        holders = (*holders, value)
        for key, item in items.items():
            if all(item is not holder for holder in holders):  # it may refer back to those
                field = place.field if is_a_series else f"{place.field}.{key}"
                is_named = has_a_name or (is_a_series and isinstance(key, str))
                yield from _leaves(item, _Place(f"{place.path}.{key}", field, is_named), holders)
    elif value is not None:
        yield place, value


def _typical(leaves: Mapping[_Place, Any]) -> dict[str, float]:
    """Return the median size of the lone numbers in each field."""
    sizes = defaultdict(list)
    for place, value in leaves.items():
        if isinstance(value, float) and math.isfinite(value):
            sizes[place.field].append(abs(value))
    return {field: float(np.median(own)) for field, own in sizes.items()}


def _error(got: Any, want: Any, typical: float) -> float:
    """A lone number may be near zero by chance, so it is measured against at least the `typical` one."""
    if type(got) is type(want) and type(want) in (_Scored, _Box):
        return float(got.error(want))
    if isinstance(want, float) and isinstance(got, float):
        got, want = np.array([got]), np.array([want])
    elif not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return 0.0 if type(got) is type(want) and got == want else math.inf
    else:
        typical = 0
    if got.shape != want.shape:
        return math.inf
    are_pixels = want.dtype == np.uint8 and want.ndim > 1 and want.max(initial=0) > 1
    is_sound = want.dtype == np.int16 and want.min(initial=0) < -1
    if want.dtype.kind not in "fc" and not (are_pixels or is_sound):  # ids, labels and masks
        return float((got != want).sum() / max(1, ((got != 0) | (want != 0)).sum()))
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    got, want = (np.where(finite, side, 0).astype(np.result_type(side, np.float64)) for side in (got, want))
    return float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), typical, 1e-12))


class Judge:
    """Gives a result's error against the first one: by the user's `compare` or `metric`, or value by value."""

    def __init__(self, wanted: Any, tolerances: Tolerances, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._tolerances, self._functions = tolerances, functions
        self.worst: str | None = None  # where the last result had its largest error
        self._wanted = copy.deepcopy(wanted) if "compare" in functions else None
        self._score = self._call("metric", wanted) if "metric" in functions else None
        self._leaves = {} if functions else dict(_leaves(wanted))
        self._typical = _typical(self._leaves)
        self.limit = tolerances.max_metric_drop or 0 if "metric" in functions else tolerances.limit()
        if len(functions) > 1:
            raise BadSetting(("validate", "metric"), "an application has one measure. Remove this, or `compare`.")
        if not (functions or self._leaves):
            raise BadSetting(("run",), "it returns nothing to compare. Return the application's results.")

    def _call(self, name: str, *results: Any) -> float:
        with code.blaming(f"`{name}`"):
            try:
                found = self._functions[name](*results, **getattr(self._tolerances, f"{name}_args"))
            except AssertionError:
                return math.inf if name == "compare" else -math.inf
        if name == "compare" and isinstance(found, bool | np.bool_):
            return 0.0 if found else math.inf
        if not isinstance(found, Real) and getattr(found, "shape", None) != ():
            raise BadSetting(("validate", name), f"it returned {found!r:.80}. Return a number.")
        return float(found)

    def __call__(self, result: Any) -> float:
        if self._functions:
            if self._score is None:
                error = self._call("compare", result, self._wanted)
            else:
                error = self._score - self._call("metric", result)
            return math.inf if math.isnan(error) else max(error, 0)
        got = dict(_leaves(result))
        errors = dict.fromkeys(got | self._leaves, math.inf)
        for place in got.keys() & self._leaves.keys():
            typical = min(self._typical.get(place.field, 0), 1 if place.is_named else math.inf)
            errors[place] = _error(got[place], self._leaves[place], typical)
        self.worst = f"result{(worst := max(errors, key=errors.__getitem__)).path}"
        return errors[worst]
