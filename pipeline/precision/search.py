"""Find a small set of nodes whose higher precision brings a graph within its budget. It knows nodes by name only.

1. Sensitivity: lower one group of nodes at a time and measure the harm, halving the groups that do the most.
2. Lift the groups with the most harm for their cost, as few as will do.
3. Try to give back each lifted group, and then its halves.

Each step has a fixed number of trials, so the result does not depend on the machine's speed.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from pipeline.config.precision import Search

Group = tuple[str, ...]
_SEGMENTS, _SPLITS, _RETURNS = 4, 10, 16
MOST_TRIALS = 4 + 2 * _SEGMENTS + 2 * _SPLITS + 5 + _RETURNS
_HEAVY = 4  # a node with this many times the median node's arithmetic is grouped apart from the light ones
_ROUNDING = 1e-12
_NODE_COST = 0.25  # lifting all nodes costs this much on top of their arithmetic, for the casts and the memory


class OutOfTime(Exception):
    pass


class Trials(Protocol):
    """Either method may raise OutOfTime."""

    def load(self, lifted: frozenset[str], give_up_at: float = math.inf) -> float:
        """Return the share of the budget used. Above `give_up_at`, any larger number will do."""

    def harm(self, lifted: frozenset[str]) -> float:
        """Return the error on the worst batch, as a share of its limit."""


@dataclass(frozen=True)
class Outcome:
    lifted: dict[str, float]  # each node, with the harm that its group does alone
    load: float
    ending: str  # met, missed, not the precision, or time limit


class Searcher:
    def __init__(self, shares: Mapping[str, float], allowance: float, trials: Trials, settings: Search) -> None:
        """`shares` has each node's share of the arithmetic, in running order. `allowance` bounds their lifted sum."""
        self._shares, self._allowance, self._trials, self._aim = shares, allowance, trials, settings.aim
        self._all = frozenset(shares)
        self._harms: dict[str, float] = {}
        self._loads: dict[frozenset[str], float] = {}

    def run(self) -> Outcome:
        ending = None
        try:
            self._loads[frozenset()] = self._trials.load(frozenset())
            if self._loads[frozenset()] > self._aim and self._all:
                if self._trials.load(self._all, 1) > 1:
                    ending = "not the precision"
                else:
                    self._search()
        except OutOfTime:
            ending = "time limit"
        lifted = min(self._loads, key=self._rank)
        harms = {name: self._harms[name] for name in self._shares if name in lifted}
        return Outcome(harms, self._loads[lifted], ending or ("met" if self._loads[lifted] <= 1 else "missed"))

    def _rank(self, lifted: frozenset[str]) -> tuple[bool, float, float]:
        """The cheapest within the aim; else the cheapest within the budget; else the least wrong."""
        load = self._loads[lifted]
        return load > self._aim, load if load > 1 else 0, self._cost(lifted)

    def _share(self, names: Iterable[str]) -> float:
        return math.fsum(map(self._shares.__getitem__, names))

    def _cost(self, names: frozenset[str] | Group) -> float:
        return self._share(names) + _NODE_COST * len(names) / max(len(self._all), 1)

    def _search(self) -> None:
        ranked: list[Group] = []
        for group in sorted(self._sensitivity(), key=lambda g: -(self._harms[g[0]] ** 2) / self._cost(g)):
            if self._share(itertools.chain(group, *ranked)) <= self._allowance + _ROUNDING:
                ranked.append(group)
        most = _union(ranked)
        self._loads[most] = self._trials.load(most)
        goal = self._aim if self._loads[most] <= self._aim else 1
        if self._loads[most] > goal or self._loads[frozenset()] <= goal:
            return
        count = bisect.bisect_left(range(len(ranked)), True, 1, key=lambda n: self._meets(_union(ranked[:n]), goal))
        lifted, queue = _union(ranked[:count]), ranked[:count]
        for _ in range(_RETURNS):
            if not queue:
                break
            queue.remove(group := max(queue, key=self._cost))
            if lifted != set(group) and self._meets(lifted.difference(group), goal):
                lifted = lifted.difference(group)
            elif len(group) > 1:
                queue += _parts(group, 2)

    def _meets(self, lifted: frozenset[str], goal: float) -> bool:
        load = self._trials.load(lifted, goal)
        if load <= goal:
            self._loads[lifted] = load
        return load <= goal

    def _sensitivity(self) -> list[Group]:
        least = sorted(self._shares.values())[len(self._shares) // 2] * _HEAVY
        heavy = {name for name, share in self._shares.items() if share > max(least, 0.1 / len(self._all))}
        kinds = [[name for name in self._shares if (name in heavy) == wanted] for wanted in (True, False)]
        floor = self._trials.harm(self._all)

        def measured(groups: Iterable[Group]) -> list[Group]:
            for group in (groups := list(groups)):
                harm = self._trials.harm(self._all.difference(group))
                own = harm if math.isinf(harm) else math.sqrt(max(harm**2 - floor**2, 0))
                self._harms |= dict.fromkeys(group, own)
            return groups

        groups = measured(part for kind in kinds for part in _parts(kind, _SEGMENTS))
        for _ in range(_SPLITS):
            if not (divisible := [group for group in groups if len(group) > 1]):
                break
            groups.remove(worst := max(divisible, key=lambda group: (self._harms[group[0]], self._cost(group))))
            groups += measured(_parts(worst, 2))
        return groups


def _parts(names: Sequence[str], count: int) -> list[Group]:
    pieces = (tuple(names[len(names) * n // count : len(names) * (n + 1) // count]) for n in range(count))
    return list(filter(None, pieces))


def _union(groups: Iterable[Group]) -> frozenset[str]:
    return frozenset(itertools.chain(*groups))
