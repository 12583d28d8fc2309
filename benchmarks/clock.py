"""Time contenders in turns, so that a drift of the card's clocks touches them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver

from pipeline.config.tolerances import DEFAULT_MAX_ERROR
from pipeline.runtime import DeviceArray, cuda

Contender = Callable[[int], object]  # does this many calls, without waiting at the end
ROUNDS, CALLS = 7, 40


def repeat(call: Callable[[int], object]) -> Contender:
    def run(count: int) -> None:
        for index in range(count):
            call(index)

    return run


def synchronize() -> None:
    with cuda.Device(0):
        cuda.check(driver.cuCtxSynchronize())


def race(contenders: Mapping[str, Contender], calls: int = CALLS) -> dict[str, float]:
    """Return each contender's milliseconds per call: the median of several rounds, after one that is not counted."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, contender in contenders.items():
            synchronize()
            start = time.perf_counter()
            contender(calls)
            synchronize()
            times[name].append((time.perf_counter() - start) / calls * 1e3)
    return {name: round(statistics.median(rounds[1:]), 4) for name, rounds in times.items()}


def checked(name: str, got: Any, want: Any, precision: str = "fp16") -> float:
    """Return the worst sample's relative error. A wrong contender ends the benchmark."""
    synchronize()
    got, want = (_on_host(array).astype(np.float32).reshape(array.shape[0], -1) for array in (got, want))
    error = float((np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max())
    if not error <= DEFAULT_MAX_ERROR[precision]:
        raise SystemExit(f"{name} is wrong: its error is {error:.3g}.")
    return float(f"{error:.2g}")


def _on_host(array: Any) -> Any:
    return array.numpy() if isinstance(array, DeviceArray) else np.asarray(getattr(array, "cpu", lambda: array)())
