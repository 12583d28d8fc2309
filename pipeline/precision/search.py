"""Find a small set of nodes to keep in higher precision, so that a graph meets its tolerance.

The search knows nodes by name only. `Trials` runs the graph with a given set of them kept.

0. If keeping the suspects, whose values underflow, meets the tolerance, that is the result. If keeping the first
   layers does, or else all light nodes, such as sums and norms, or else both ends, only those are searched.
1. Measure each group's sensitivity: the error when that group alone is in low precision. The most sensitive
   groups are split in two and measured again.
2. The most sensitive groups, per FLOP, go back to the higher precision until the tolerance is met.
3. Each of those, and then each of its halves, is tried in low precision once more, and stays there if the
   tolerance still holds.

Each step has a fixed number of trials, so the result does not depend on the machine's speed.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from pipeline.config.precision import Search
from pipeline.results import RepairOutcome

Group = tuple[str, ...]
Lead = Callable[[frozenset[str]], Iterable[str]]
_SEGMENTS, _SPLITS, _RETURNS, _HALVINGS = 4, 10, 16, 4
MOST_TRIALS = 8 + 2 * _SEGMENTS + 2 * _SPLITS + 5 + _RETURNS
_HEAVY = 4  # a node with this many times the median node's FLOPs is grouped apart from the light ones
_MOST_LIGHT = 0.05  # of the FLOPs, for all light nodes together
_MOST_FIRST = 0.08  # of the FLOPs, for the first layers. A trained network can amplify their rounding many times
_LEADS, _HELPS = 3, 0.9
_TIME_FOR_MEASURING = 0.5  # of the limit, so that there is time to use what was measured
_TIME_FOR_A_START = 0.2  # past this, the rest of the limit is too short to measure groups, or to find a lead
_ROUNDING = 1e-12
_NODE_COST = 0.25  # keeping all nodes in fp32 costs this much on top of their FLOPs, for the casts and the memory


class OutOfTime(Exception):
    pass


class Trials(Protocol):
    """Either method may raise OutOfTime."""

    def usage(self, kept: frozenset[str], give_up_at: float = math.inf) -> float:
        """Return the share of the tolerance used. Above `give_up_at`, any larger number will do."""

    def worst_batch_usage(self, kept: frozenset[str]) -> float:
        """Return the error on the worst batch, as a share of its tolerance."""

    def time_used(self) -> float:
        """Return the share of the time limit that has passed."""


@dataclass(frozen=True)
class SearchResult:
    kept: dict[str, float | None]  # each node, with the sensitivity of its group; None if that was not measured
    usage: float
    ending: RepairOutcome


class Searcher:
    def __init__(
        self,
        shares: Mapping[str, float],
        allowance: float,
        trials: Trials,
        settings: Search,
        products: Collection[str] = (),
    ) -> None:
        """`shares` has each node's share of the FLOPs, in running order. `allowance` bounds the kept share.

        The `products` never count as light: TensorRT may fail on small ones in fp32 among large ones in fp16.
        """
        self._shares, self._allowance, self._trials, self._aim = shares, allowance, trials, settings.aim
        self._all = frozenset(shares)
        least = max(_HEAVY * statistics.median_high(shares.values()), 0.1 / len(shares)) if shares else 0
        self._light = frozenset(name for name, share in shares.items() if share <= least).difference(products)
        most = min(_MOST_FIRST, allowance)
        self._first = self._leading(list(shares), most)
        self._ends = self._leading(list(shares), most / 2) | self._leading(list(shares)[::-1], most / 2)
        self._sensitivities: dict[str, float] = {}
        self._usages: dict[frozenset[str], float] = {}
        self._ending: RepairOutcome | None = None

    def _leading(self, names: Sequence[str], most: float) -> frozenset[str]:
        totals = itertools.accumulate(map(self._shares.__getitem__, names))
        return frozenset(name for name, total in zip(names, totals, strict=True) if total <= most)

    def run(self, suspects: Iterable[str] = (), lead: Lead | None = None) -> SearchResult:
        """`lead` names the first nodes that are wrong while some others are kept."""
        try:
            self._mend(suspects, lead)
        except OutOfTime:
            self._ending = "time limit"
        kept = min(self._usages, key=self._rank)
        sensitivities = {name: self._sensitivities.get(name) for name in self._shares if name in kept}
        return SearchResult(
            sensitivities, self._usages[kept], self._ending or ("met" if self._usages[kept] <= 1 else "missed")
        )

    def _mend(self, suspects: Iterable[str], lead: Lead | None) -> None:
        """Try the cheapest remedies first."""
        self._usages[frozenset()] = usage = self._trials.usage(frozenset())
        if usage <= self._aim or not self._all:
            return
        if self._mended_by(suspects, self._aim if usage <= 1 else 1):
            return
        if self._is_slow():  # a lead takes many trials, and the first layers take one
            is_mended = self._mended_within(self._first) or self._led(lead)
        else:
            is_mended = self._led(lead) or self._mended_within(self._first)
        if is_mended:
            return
        if self._share(self._light) <= _MOST_LIGHT and self._mended_by(self._light, self._aim):
            if self._is_slow():
                self._halve(tuple(name for name in self._shares if name in self._light))
                raise OutOfTime
            self._search(self._light)
        elif self._mended_within(self._ends):  # a small decoder around a large encoder, as in SAM
            return
        elif self._trials.usage(self._all, 1) > 1:
            self._ending = "not the precision"
        else:
            self._search(self._all)

    def _is_slow(self) -> bool:
        return self._trials.time_used() > _TIME_FOR_A_START

    def _mended_within(self, layers: frozenset[str]) -> bool:
        if layers <= self._light or not self._mended_by(layers, self._aim):
            return False
        if self._is_slow():
            raise OutOfTime
        self._search(layers)
        return True

    def _halve(self, kept: Group) -> None:
        """Keep only the later or the earlier half of some nodes, while that is enough."""
        for _ in range(_HALVINGS):
            halves = (half for half in reversed(_parts(kept, 2)) if self._meets(frozenset(half), self._aim))
            if len(kept) < 2 or not (kept := next(halves, ())):
                return

    def _mended_by(self, suspects: Iterable[str], goal: float) -> bool:
        kept = self._all.intersection(suspects)
        return bool(kept) and self._share(kept) <= self._allowance + _ROUNDING and self._meets(kept, goal)

    def _led(self, lead: Lead | None) -> bool:
        """Keep the first node that is wrong, and then the next, while that helps."""
        kept = frozenset[str]()
        for _ in range(_LEADS if lead else 0):
            assert lead
            before, more = self._usages[kept], kept | self._all.intersection(lead(kept))
            if more == kept or self._share(more) > self._allowance + _ROUNDING:
                break
            self._usages[kept := more] = usage = self._trials.usage(more)
            if usage <= self._aim or usage > _HELPS * before:
                break
        return bool(kept) and self._usages[kept] <= 1

    def _rank(self, kept: frozenset[str]) -> tuple[bool, float, float]:
        """The cheapest within the aim; else the cheapest within the tolerance; else the least wrong."""
        usage = self._usages[kept]
        return usage > self._aim, usage if usage > 1 else 0, self._cost(kept)

    def _share(self, names: Iterable[str]) -> float:
        return math.fsum(map(self._shares.__getitem__, names))

    def _cost(self, names: frozenset[str] | Group) -> float:
        return self._share(names) + _NODE_COST * len(names) / max(len(self._all), 1)

    def _search(self, among: frozenset[str]) -> None:
        ranked: list[Group] = []
        for group in sorted(
            self._measure_groups(among), key=lambda g: -(self._sensitivities[g[0]] ** 2) / self._cost(g)
        ):
            if self._share(itertools.chain(group, *ranked)) <= self._allowance + _ROUNDING:
                ranked.append(group)
        most = _union(ranked)
        self._usages[most] = self._trials.usage(most)
        goal = self._aim if self._usages[most] <= self._aim else 1
        if self._usages[most] > goal or self._usages[frozenset()] <= goal:
            return
        count = bisect.bisect_left(range(len(ranked)), True, 1, key=lambda n: self._meets(_union(ranked[:n]), goal))
        kept, queue = _union(ranked[:count]), ranked[:count]
        for _ in range(_RETURNS):
            if not queue:
                break
            queue.remove(group := max(queue, key=self._cost))
            if kept != set(group) and self._meets(kept.difference(group), goal):
                kept = kept.difference(group)
            elif len(group) > 1:
                queue += _parts(group, 2)

    def _meets(self, kept: frozenset[str], goal: float) -> bool:
        """Until a set is within the tolerance, one that misses only the aim is noted too, as time may run out."""
        most = goal if min(self._usages.values()) <= 1 else max(goal, 1)
        if (usage := self._trials.usage(kept, most)) <= most:
            self._usages[kept] = usage
        return usage <= goal

    def _measure_groups(self, among: frozenset[str]) -> list[Group]:
        kinds = [[name for name in self._shares if name in kind] for kind in (among - self._light, among & self._light)]
        floor = self._trials.worst_batch_usage(among)

        def measured(groups: Iterable[Group]) -> list[Group]:
            for group in (groups := list(groups)):
                usage = self._trials.worst_batch_usage(among.difference(group))
                own = usage if math.isinf(usage) else math.sqrt(max(usage**2 - floor**2, 0))
                self._sensitivities |= dict.fromkeys(group, own)
            return groups

        groups = measured(part for kind in kinds for part in _parts(kind, _SEGMENTS))
        for _ in range(_SPLITS):
            if not (divisible := [group for group in groups if len(group) > 1]):
                break
            if self._trials.time_used() > _TIME_FOR_MEASURING:
                self._ending = "time limit"
                break
            groups.remove(worst := max(divisible, key=lambda group: (self._sensitivities[group[0]], self._cost(group))))
            groups += measured(_parts(worst, 2))
        return groups


def _parts(names: Sequence[str], count: int) -> list[Group]:
    pieces = (tuple(names[len(names) * n // count : len(names) * (n + 1) // count]) for n in range(count))
    return list(filter(None, pieces))


def _union(groups: Iterable[Group]) -> frozenset[str]:
    return frozenset(itertools.chain(*groups))
