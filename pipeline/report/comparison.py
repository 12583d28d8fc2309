"""Compare the engines with those of an earlier revision. The gate, `diff` and the reports share this."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.config.tolerances import metric_named
from pipeline.report.metrics import Entries
from pipeline.results import SKIPPED, Baseline, EngineInterface, EngineMetrics, Released, Timing

# How far two runs of one engine may differ, as a share and in ms. A whole call also depends on the host.
_NOISE = {"device_ms": (0.03, 0.005), "p50_ms": (0.1, 0.05)}
HEAD = ("Engine", "Status", "Error", "Accuracy", "Latency, p50")


def released(entry: EngineMetrics) -> Released:
    facts = entry.model_dump(include={"model", "precision", "status", "deploy", "target", "error", "accuracy", "gpu"})
    timings = {shape: Timing(p50_ms=t.p50_ms, device_ms=t.device_ms) for shape, t in entry.timings.items()}
    data, engine = entry.hashes.get("data"), entry.hashes.get("engine")
    facts |= {"metric": metric_named(metric)} if (metric := entry.budget.get("metric")) else {}
    return Released(**facts, data=data, engine=engine, timings=timings, interface=entry.interface or _implied(entry))


def _implied(entry: EngineMetrics) -> EngineInterface | None:
    """Metrics of release 0.1 name only the outputs, and the shapes that were checked."""
    sizes = {axis: [shape[axis] for shape in entry.shapes] for axis in next(iter(entry.shapes), {})}
    dims = {axis: (min(own), max(own), 0) for axis, own in sizes.items()}
    return EngineInterface(inputs=None, outputs=dict.fromkeys(entry.outputs), dims=dims) if entry.outputs else None


@dataclass(frozen=True)
class Change:
    """One engine, before and after. One of the two is None for an engine that is new or removed."""

    name: str
    earlier_name: str | None
    before: Released | None
    after: Released | None

    @property
    def accuracy_drop(self) -> float | None:
        old, new = self._both("accuracy")
        return None if old is None or new is None or len(set(self._both("metric"))) > 1 else round(old - new, 9)

    @property
    def is_successor(self) -> bool:
        """Whether it takes the earlier engine's place, by its name or as the one that is deployed."""
        return self.name == self.earlier_name or all(self._both("deploy"))

    def _both(self, name: str) -> tuple[Any, Any]:
        return getattr(self.before, name, None), getattr(self.after, name, None)

    def timings(self) -> dict[str, tuple[Timing, Timing]]:
        """Return the shapes that both were timed at, if on one kind of GPU."""
        old, new = self.before, self.after
        if not (old and new and old.gpu == new.gpu):
            return {}
        return {shape: (old.timings[shape], timing) for shape, timing in new.timings.items() if shape in old.timings}

    def slowdowns(self, limit: float) -> Iterator[str]:
        for shape, pair in self.timings().items():
            for measure, (share, milliseconds) in _NOISE.items():
                old, new = (getattr(timing, measure) for timing in pair)
                if old and new and new > old * (1 + limit + share) + milliseconds:
                    yield f"at {shape}, {measure} rose by {new / old - 1:.0%}, from {old:.3f} to {new:.3f}"
                    break

    def interface_changes(self, only_breaking: bool = False) -> list[str]:
        """A range that still holds every earlier size breaks no client."""
        old, new = self._both("interface")
        if not (old and new):
            return []
        found = [*_tensors("input", old.inputs, new.inputs), *_tensors("output", old.outputs, new.outputs)]
        for axis in old.dims.keys() & new.dims.keys():
            (low, high, step), (new_low, new_high, new_step) = old.dims[axis], new.dims[axis]
            on_step = not (step and new_step) or (
                (low - new_low) % new_step == 0 and (step % new_step == 0 or low == high)
            )
            if only_breaking and new_low <= low and high <= new_high and on_step:
                continue
            if (low, high) != (new_low, new_high) or (step and new_step and step != new_step):
                found.append(
                    f"axis '{axis}' was {_range(low, high, step)}, and is {_range(new_low, new_high, new_step)}"
                )
        return sorted(found)

    def notes(self) -> list[str]:
        old, new = self._both("data")
        other_samples = self.accuracy_drop is not None and old != new
        other_gpu = self.before and self.after and self.before.timings and self.before.gpu != self.after.gpu
        return [
            *(f"the interface changed, which can break callers: {text}" for text in self.interface_changes()),
            *["the samples have changed, so the two accuracies are of different data"] * other_samples,
            *["it was not timed on the same kind of GPU, so its speed is not compared"] * bool(other_gpu),
        ]

    def row(self) -> list[str]:
        """Return the cells after the name, under HEAD."""
        old, new = self._both("status")
        latency = (f"{a.p50_ms:.3f} → {b.p50_ms:.3f} ms, {shape}" for shape, (a, b) in self.timings().items())
        status = "removed" if not new else f"new: {new}" if not old else _pair(old, new, "")
        accuracy = _pair(*self._both("accuracy"), ".4g" if any(self._both("metric")) else ".2%")
        return [status, _pair(*self._both("error"), ".1e"), accuracy, "; ".join(latency)]

    @property
    def title(self) -> str:
        return self.name if self.earlier_name in (None, self.name) else f"{self.earlier_name} → {self.name}"


def _pair(old: object, new: object, form: str) -> str:
    texts = ["none" if value is None else format(value, form) for value in (old, new)]
    return "" if old is new is None else " → ".join(dict.fromkeys(texts))


def _range(low: int, high: int, step: int) -> str:
    return f"{low} to {high}" + f" in steps of {step}" * (step > 1)


def _tensors(kind: str, old: Mapping[str, str | None] | None, new: Mapping[str, str | None] | None) -> Iterator[str]:
    if old is None or new is None:
        return
    for name in {**old, **new}:
        if name not in old or name not in new:
            yield f"{kind} '{name}' is {'new' if name in new else 'gone'}"
        elif old[name] and new[name] and old[name] != new[name]:
            yield f"{kind} '{name}' was {old[name]}, and is {new[name]}"


def compare(engines: Entries, baseline: Baseline | None) -> list[Change]:
    if baseline is None:
        return []
    changes = []
    for name, entry in engines.items():
        after = released(entry)
        earlier = _counterpart(name, after, baseline.engines, {other.model for other in engines.values()})
        changes.append(Change(name, earlier, baseline.engines[earlier] if earlier else None, after))
    removed = (name for name in baseline.engines if name not in (*engines, *(c.earlier_name for c in changes)))
    return changes + [Change(name, name, baseline.engines[name], None) for name in removed]


def _counterpart(name: str, after: Released, earlier: Mapping[str, Released], models: Collection[str]) -> str | None:
    """A new name or another `deploy` must not get round the gate. So take the model's engine that is most like it."""
    built = {n: e for n, e in earlier.items() if e.status != SKIPPED}
    own = {n: e for n, e in built.items() if e.model == after.model}
    replaced = [n for n, e in own.items() if e.deploy and after.deploy and e.target == after.target]
    if name in earlier and (name in replaced or not replaced):
        return name
    own = own or {n: e for n, e in built.items() if e.model not in models and e.data == after.data}  # it is renamed

    def likeness(other: str) -> tuple[bool, ...]:
        old = own[other]
        return old.target == after.target, old.deploy and after.deploy, old.precision == after.precision

    return max(own, key=likeness, default=None)
