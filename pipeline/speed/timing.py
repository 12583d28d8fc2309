"""Time calls by the clock on the wall, which is what a caller waits for."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

_WARM_UP = 10
_FEWEST, _MOST = 30, 2000
CLEAR_GAIN = 1.05


@dataclass(frozen=True)
class Latency:
    p50_ms: float
    p99_ms: float
    calls: int


def latency(call: Callable[[], object], seconds: float = 0.5) -> Latency:
    """Time single calls, each of which must return only when its work is done."""
    for _ in range(_WARM_UP):
        call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST or (len(times) < _MOST and time.perf_counter() < end):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    p50, p99 = np.percentile(times, [50, 99]) * 1e3
    return Latency(round(float(p50), 4), round(float(p99), 4), len(times))


def speedup(new: Callable[[], object], old: Callable[[], object], rounds: int = 6) -> float:
    """Return how many times as fast `new` is, by the best of calls that take turns: load disturbs those least."""
    times = np.zeros((rounds, 2))
    for turn in np.ndindex(times.shape):
        start = time.perf_counter()
        (new, old)[turn[1]]()
        times[turn] = time.perf_counter() - start
    of_new, of_old = times.min(axis=0)
    return round(float(of_old / of_new), 2)


def interval(stream: Callable[[int], Iterable[object]], count: int) -> float:
    """Return the seconds per result of a stream that is asked for `count` of them."""
    deque(stream(_WARM_UP), maxlen=0)
    start = time.perf_counter()
    deque(stream(count), maxlen=0)
    return (time.perf_counter() - start) / count


def wait_until_idle(window: float = 1, most: float = 300) -> None:
    """Wait, in seconds, until no thread of this process is at work."""
    for _ in range(int(most / window)):
        before = time.process_time()
        time.sleep(window)
        if time.process_time() - before < window / 10:
            return
