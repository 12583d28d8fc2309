"""Where marks go, in percent of a chart. The page draws them with CSS, so they fit any width and need no script."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pipeline.report.metrics import Entries
from pipeline.results import EngineMetrics

_LEAST_ERROR = 1e-8  # a smaller one, and zero, is drawn at this


class Decades:
    """A logarithmic scale over whole powers of ten."""

    def __init__(self, values: Iterable[float]) -> None:
        powers = [math.log10(max(value, _LEAST_ERROR)) for value in values] or [0]
        self._low, self._high = math.ceil(min(powers)) - 1, math.floor(max(powers)) + 1

    def at(self, value: float) -> float:
        return round(100 * (math.log10(max(value, _LEAST_ERROR)) - self._low) / (self._high - self._low), 1)

    def ticks(self) -> list[tuple[float, str]]:
        powers = range(self._low, self._high + 1, 1 + (self._high - self._low) // 6)
        return [(self.at(10.0**power), f"1e{power}") for power in powers if 10.0**power >= _LEAST_ERROR]


@dataclass(frozen=True)
class Dot:
    name: str
    entry: EngineMetrics
    milliseconds: float
    x: float
    y: float


@dataclass(frozen=True)
class Scatter:
    shape: str
    dots: list[Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def by_shape(engines: Entries) -> dict[str, dict[str, float]]:
    """Return the engines' median latencies at each shape."""
    shapes: dict[str, dict[str, float]] = {}
    for name, entry in engines.items():
        for shape, timing in entry.timings.items():
            shapes.setdefault(shape, {})[name] = timing.p50_ms
    return shapes


def error_against_latency(engines: Entries) -> Scatter | None:
    """Compare the engines at the last of the shapes that most of them were timed at."""
    shapes = by_shape({name: entry for name, entry in engines.items() if entry.error is not None})
    if not shapes:
        return None
    shape = max(reversed(shapes), key=lambda label: len(shapes[label]))
    times = shapes[shape]
    errors, end = Decades(engines[name].error or 0 for name in times), _round_up(1.05 * max(times.values()))
    dots = [
        Dot(name, engines[name], time, round(100 * time / end, 1), errors.at(engines[name].error or 0))
        for name, time in times.items()
    ]
    return Scatter(shape, dots, [(25 * n, f"{end * n / 4:g}") for n in range(5)], errors.ticks())


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(max(value, 1e-6)))
    return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= value)


def longest(shapes: Mapping[str, Mapping[str, float]]) -> float:
    return max(time for times in shapes.values() for time in times.values())
