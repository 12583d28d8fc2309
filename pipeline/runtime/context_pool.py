"""Choose the execution context for a call: a dedicated one for an `opt` or a frequent shape, else a shared one."""

import time
from collections import Counter, OrderedDict
from typing import Any

from pipeline.runtime import cuda
from pipeline.runtime.execution_context import ExecutionContext
from pipeline.runtime.loaded_engine import LoadedEngine
from pipeline.runtime.signature import Call, Signature

# A shape gets a CUDA graph, and then a context of its own, only after enough calls to repay the cost. A graph takes
# about 2 ms to capture, and saves half a millisecond a call. A context takes over 100 ms to make, and saves a change
# of shape, which costs RTX about 10 ms on a transformer. These three count calls.
CAPTURE_AFTER = 8
PROMOTE_AFTER = 16
REPLACE_AFTER = 1024  # far more, or many frequent shapes would push each other out for ever
_COUNTED_SHAPES = 4096
_SAVE_KERNELS_AFTER_SECONDS = 0.5


def _sizes(call: Call) -> list[int]:
    return [size for shape in (*call.shapes, *call.values) for size in shape]


class ContextPool:
    def __init__(self, loaded: LoadedEngine, signature: Signature, max_graphs: int) -> None:
        self._loaded = loaded
        self._signature = signature
        self._max_graphs = max_graphs
        self._exact: dict[Call, ExecutionContext] = {}  # for the profiles whose min equals their max
        self._frequent: OrderedDict[Call, ExecutionContext] = OrderedDict()
        self._shared: dict[int, ExecutionContext] = {}  # by profile
        self._started: set[int] = set()  # the profiles that have run
        self._uses: Counter[Call] = Counter()
        self._new_shape_since: float | None = None
        self._kernels_unsaved = False
        self.calls = 0

    def context_for(self, call: Call) -> ExecutionContext:
        """Return a context that is bound to these input shapes. This may create one, or evict another."""
        self.calls += 1
        if context := self._exact.get(call):
            return context
        if context := self._frequent.get(call):
            self._frequent.move_to_end(call)
            return context
        for profile, context in self._shared.items():
            if context.call == call:
                return self._use_and_promote(call, profile)
        profile = self._signature.profile(call)
        self._new_shape_since, self._kernels_unsaved = time.perf_counter(), True
        if self._loaded.manifest.profiles[profile].exact:
            context = ExecutionContext(self._loaded, profile, capture_after=1)
            context.bind(call)
            self._exact[call] = context
            return context
        if profile not in self._shared:
            self._shared[profile] = ExecutionContext(self._loaded, profile, CAPTURE_AFTER)
        if profile not in self._started and self._loaded.backend.spec.compiles_at_run_time:
            self._start_above_size_one(self._shared[profile], profile, call)
            self._started.add(profile)
        self._shared[profile].bind(call)
        return self._use_and_promote(call, profile)

    def _start_above_size_one(self, context: ExecutionContext, profile: int, call: Call) -> None:
        """If a profile's first call has a dynamic axis of size 1, run a larger shape on zeros before it.

        TensorRT-RTX 1.4 compiles the kernels for all sizes from the first shape that it meets. From batch 1, those
        of an fp32 dense layer are wrong at every larger batch, in all of the engine's contexts.
        """
        smallest, tuned, largest = (self._signature.call_at(profile, end) for end in ("min", "opt", "max"))

        def has_size_one(shapes: Call) -> bool:
            return any(
                low != high and size == 1
                for low, size, high in zip(*map(_sizes, (smallest, shapes, largest)), strict=True)
            )

        if has_size_one(call):
            context.bind(largest if has_size_one(tuned) else tuned)
            for binding in context.uploads:
                cuda.fill_with_zeros(binding.address, binding.size, self._loaded.begin())
            context.run()

    def _use_and_promote(self, call: Call, profile: int) -> ExecutionContext:
        """Return a profile's shared context, and hand it over to a shape that has become frequent."""
        context = self._shared[profile]
        if len(self._uses) >= _COUNTED_SHAPES:
            self._uses.clear()
        self._uses[call] += 1
        full = len(self._frequent) >= self._max_graphs
        if self._uses[call] >= (REPLACE_AFTER if full else PROMOTE_AFTER) and self._max_graphs and self._loaded.graphs:
            if full:
                self._loaded.stream.synchronize()
                self._frequent.popitem(last=False)
                self._uses.clear()
            self._uses.pop(call, None)
            context.capture_after = 1
            self._frequent[call] = self._shared.pop(profile)
        return context

    def run(self, context: ExecutionContext) -> None:
        """Queue a context's work. Kernels that were slow to compile are saved at once: a server may never close."""
        context.run()
        if self._new_shape_since is not None:
            if time.perf_counter() - self._new_shape_since > _SAVE_KERNELS_AFTER_SECONDS:
                self._loaded.save_kernels()
                self._kernels_unsaved = False
            self._new_shape_since = None

    def discard(self, context: ExecutionContext) -> None:
        """Hand out this context no more."""
        pools: tuple[dict[Any, ExecutionContext], ...] = self._exact, self._frequent, self._shared
        for pool in pools:
            for key in [key for key, own in pool.items() if own is context]:
                del pool[key]

    def graph_count(self) -> int:
        contexts = [*self._exact.values(), *self._frequent.values(), *self._shared.values()]
        return sum(1 for context in contexts if context.graph)

    def close(self) -> None:
        if self._kernels_unsaved:
            self._loaded.save_kernels()
        self._exact.clear()
        self._frequent.clear()
        self._shared.clear()
