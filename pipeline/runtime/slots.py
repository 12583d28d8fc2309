"""Give each call a slot: its own where the shape is tuned or frequent, and a shared one otherwise."""

import time
from collections import Counter, OrderedDict

from pipeline.runtime.program import Program
from pipeline.runtime.signature import Call, Signature
from pipeline.runtime.slot import Slot

# Each cost is paid once a shape has been used often enough to have earned it back. A graph takes about 2 ms to
# capture, and saves half a millisecond a call. A context takes over 100 ms to make, and saves a change of shape,
# which costs RTX about 10 ms on a transformer.
CAPTURE_AFTER = 8
PROMOTE_AFTER = 16
REPLACE_AFTER = 1024  # far more, or many frequent shapes would push each other out for ever
_COUNTED_SHAPES = 4096
_COMPILING_SECONDS = 0.5


class Slots:
    def __init__(self, program: Program, signature: Signature, max_graphs: int) -> None:
        self._program = program
        self._signature = signature
        self._max_graphs = max_graphs
        self._tuned: dict[Call, Slot] = {}
        self._frequent: OrderedDict[Call, Slot] = OrderedDict()
        self._shared: dict[int, Slot] = {}  # by profile
        self._uses: Counter[Call] = Counter()
        self._started: float | None = None
        self._unsaved = False

    def __getitem__(self, call: Call) -> Slot:
        if slot := self._tuned.get(call):
            return slot
        if slot := self._frequent.get(call):
            self._frequent.move_to_end(call)
            return slot
        for profile, slot in self._shared.items():
            if slot.call == call:
                return self._count(call, profile)
        profile = self._signature.profile(call)
        self._started, self._unsaved = time.perf_counter(), True
        if self._program.manifest.profiles[profile].exact:
            slot = Slot(self._program, profile, capture_after=1)
            slot.bind(call)
            self._tuned[call] = slot
            return slot
        if profile not in self._shared:
            self._shared[profile] = Slot(self._program, profile, CAPTURE_AFTER)
        self._shared[profile].bind(call)
        return self._count(call, profile)

    def _count(self, call: Call, profile: int) -> Slot:
        """Return a profile's shared slot, and hand it over to a shape that has become frequent."""
        slot = self._shared[profile]
        if len(self._uses) >= _COUNTED_SHAPES:
            self._uses.clear()
        self._uses[call] += 1
        full = len(self._frequent) >= self._max_graphs
        if self._uses[call] >= (REPLACE_AFTER if full else PROMOTE_AFTER) and self._max_graphs and self._program.graphs:
            if full:
                self._program.stream.synchronize()
                self._frequent.popitem(last=False)
                self._uses.clear()
            self._uses.pop(call, None)
            slot.capture_after = 1
            self._frequent[call] = self._shared.pop(profile)
        return slot

    def run(self, slot: Slot) -> None:
        """Queue a slot's work. Kernels that were slow to compile are saved at once: a server may never close."""
        slot.run()
        if self._started is not None:
            if time.perf_counter() - self._started > _COMPILING_SECONDS:
                self._program.save_kernels()
                self._unsaved = False
            self._started = None

    def graph_count(self) -> int:
        slots = [*self._tuned.values(), *self._frequent.values(), *self._shared.values()]
        return sum(1 for slot in slots if slot.graph)

    def close(self) -> None:
        if self._unsaved:
            self._program.save_kernels()
        self._tuned.clear()
        self._frequent.clear()
        self._shared.clear()
