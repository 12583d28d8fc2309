"""What a comparison with the source model has found so far."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pipeline.checks.measures import Gathered, Measures
from pipeline.results import DecodingResult, PaddingResult

_ROUNDING = 1e-15  # 1 - 0.9 is a little less than 0.1


@dataclass
class Findings:
    error: float | None = None  # the worst of all outputs; None where nothing could be measured
    outputs: dict[str, Measures] = field(default_factory=dict)
    accuracy: float | None = None
    source_accuracy: float | None = None  # on the same samples
    agreement: float | None = None
    usage: float = 0.0  # the greatest share of any tolerance that is used; above 1 it fails
    batch_usage: list[float] = field(default_factory=list)  # the same for each batch, by its largest error
    failed_batches: dict[int, float] = field(default_factory=dict)  # by number, with the share of the tolerance
    failed_steps: dict[int, float] = field(default_factory=dict)
    shapes: list[dict[str, int]] = field(default_factory=list)
    crash: str | None = None
    batch_independent: bool | None = None  # None where that could not be checked
    padding: dict[str, PaddingResult] = field(default_factory=dict)
    split_batches: dict[int, int] = field(default_factory=dict)
    gpu_decoding: DecodingResult | None = None
    latest: dict[str, float] = field(default_factory=dict)  # each output's error on the last batch
    gathered: dict[str, Gathered] = field(default_factory=dict)
    _failure: float = 0.0
    _problems: dict[tuple[str, str], tuple[float, str]] = field(default_factory=dict)

    def fail(self, kind: tuple[str, str], text: str, size: float = math.inf) -> None:
        """Keep the worst problem of each kind."""
        self.usage = max(self.usage, size)
        if kind[1] != "small":  # which may show only across several batches
            self._failure = max(self._failure, size)
        if size > self._problems.get(kind, (-math.inf, ""))[0]:
            self._problems[kind] = size, text

    def spend(self, kind: tuple[str, str], used: float, limit: float, text: str) -> None:
        """Use up part of a tolerance, and fail beyond it."""
        share = used / (limit + _ROUNDING)
        self.usage = max(self.usage, share)
        if share > 1:
            self.fail(kind, text, share)

    @contextmanager
    def of_case(self, failed: dict[int, float], number: int) -> Iterator[None]:
        """Note a batch or a step if it fails within the block."""
        self._failure = 0
        yield
        if self._failure:
            failed[number] = self._failure

    @property
    def problems(self) -> list[str]:
        return [text for _, text in self._problems.values()]

    @property
    def failing_outputs(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._problems if name))

    @property
    def failed_checks(self) -> list[str]:
        return list(dict.fromkeys(kind for _, kind in self._problems))
