"""Run an application, and record the calls of its outermost modules: their time, their shapes and some samples."""

from __future__ import annotations

import contextlib
import heapq
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pipeline.apps import calls, changes, modules
from pipeline.apps.calls import Form, Pieces, Unsupported
from pipeline.runtime.manifest import Arrays, Shape
from pipeline.user import code

Run = Callable[[Any], Any]
_MOST_SAMPLES, _MOST_BYTES = 32, 256 << 20  # for each kind of call
_FEWEST_SAMPLES, _MOST_WEIGHTS = 4, 2**32  # each sample runs on the CPU several times, so a large module gets fewer
_NO_ONE_FORM = ("varies",)
_VARYING = "its Python arguments change from call to call"
_MOST_KINDS, _MOST_SHAPES = 8, 4096
_MOST_ENGINES = 2  # of one module, as for a decoder's first step and its others. Each holds the weights


class Pattern(NamedTuple):
    """All of a call that an engine has built in."""

    arguments: Form
    autocast: tuple[str | None, ...]  # its dtype on the CPU and on the GPU, where it is on


def pattern(args: Any, kwargs: Any) -> tuple[Pattern, Pieces]:
    form, pieces = calls.of_arguments(args, kwargs)
    dtypes = [str(torch.get_autocast_dtype(on)) if torch.is_autocast_enabled(on) else None for on in ("cpu", "cuda")]
    return Pattern(form, tuple(dtypes)), pieces


def needs_gradients(weights: Any, inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for own in (inputs, weights) for tensor in own)


@dataclass
class Calls:
    """Those of one module that have one pattern. The samples are spread evenly over them."""

    pattern: Pattern
    inputs: list[str]
    most_samples: int
    result: Form | None = None
    shapes: Counter[tuple[Shape, ...]] = field(default_factory=Counter)
    samples: list[Arrays] = field(default_factory=list)
    seconds: float = 0
    count: int = 0
    _every: int = 1

    def __deepcopy__(self, memo: object) -> Calls:
        return self

    def add(self, tensors: list[torch.Tensor]) -> None:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        if shapes in self.shapes or len(self.shapes) < _MOST_SHAPES:
            self.shapes[shapes] += 1
        if not self.count % self._every:
            self.samples.append(dict(zip(self.inputs, map(_to_array, tensors), strict=True)))
            size = sum(array.nbytes for sample in self.samples for array in sample.values())
            if len(self.samples) > self.most_samples or (size > _MOST_BYTES and len(self.samples) > 2):
                self.samples, self._every = self.samples[::2], 2 * self._every
        self.count += 1


def _to_array(tensor: torch.Tensor) -> Any:
    dtype = torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


class Recorder(modules.Patch):
    def __init__(self, path: str, module: torch.nn.Module, thread: threading.local) -> None:
        super().__init__(module)
        self.path, self.callers = path, set[str]()
        self._thread, self._kinds, self.seconds, self.overhead = thread, dict[Pattern, Calls](), 0.0, 0.0
        self.count = 0
        self.fault: str | None = None  # why some calls could not be an engine's

    @property
    def calls(self) -> list[Calls]:
        """The most frequent kinds of call. Unlike their time, that is the same on every machine."""
        usable = (own for own in self._kinds.values() if own.result not in (None, _NO_ONE_FORM))
        return heapq.nlargest(_MOST_ENGINES, usable, key=lambda own: (own.count, len(own.inputs)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if outer := getattr(self._thread, "outer", None):
            self.callers.add(outer)
            return self.original(*args, **kwargs)
        noting = modules.clock()
        try:
            own, given = self._noted(args, kwargs)
        except (Unsupported, TypeError) as error:  # NumPy lacks some of PyTorch's dtypes
            own, self.fault = None, str(error)
        self._thread.outer, start = self.path, modules.clock()
        try:
            result = self.original(*args, **kwargs)
        finally:
            self._thread.outer = None
        seconds = modules.clock() - start
        self.count, self.seconds, self.overhead = self.count + 1, self.seconds + seconds, self.overhead + start - noting
        try:
            if own:
                own.seconds += seconds
                form, made = calls.of_result(result, given)
                if not made.tensors:
                    raise Unsupported("it returns no new tensor")
                if form != (own.result or form):
                    raise Unsupported("the Python values or the layout of its result change from call to call")
                own.result = form
        except Unsupported as error:
            assert own
            self.fault, own.result = str(error), _NO_ONE_FORM
        return result

    def _noted(self, args: Any, kwargs: Any) -> tuple[Calls, Pieces]:
        key, given = pattern(args, kwargs)
        if isinstance(self.module, torch.jit.ScriptModule):
            raise Unsupported("it is TorchScript. Convert it with `optimize`")
        if any(part.training for part in self.module.modules()):
            raise Unsupported("it is in training mode. Call `eval()` on it")
        if needs_gradients(self.module.parameters(), given.tensors):
            raise Unsupported("it is called with gradients. Use `torch.no_grad()`")
        if not given.tensors:
            raise Unsupported("it is called with no tensor")
        if key not in self._kinds:
            if len(self._kinds) >= _MOST_KINDS:
                raise Unsupported(_VARYING)
            fitting = _MOST_WEIGHTS // max(1, sum(weight.numel() for weight in self.module.parameters()))
            most = min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, fitting))
            self._kinds[key] = Calls(key, given.names(self._parameters()), most)
        self._kinds[key].add(given.tensors)
        return self._kinds[key], given

    def _parameters(self) -> list[str]:
        with contextlib.suppress(ValueError):
            found = inspect.signature(self.original).parameters.values()
            return [own.name for own in found if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
        return []


class Recorded(NamedTuple):
    share: float  # of the application's time
    shares: list[float]  # of that time too, for each of the `calls`
    calls: list[Calls]  # of each signature that can have an engine, the most frequent first
    fault: str | None  # why it can be no engine
    callers: set[str]  # the other candidates that call it. Those calls are not recorded


def timed(app: object, run: Run) -> tuple[Any, float]:
    """Return the result, and the seconds that it took without the seeding."""
    with modules.seeded(), code.blaming("`run`"):
        start = modules.clock()
        return list(result) if isinstance(result := run(app), Iterator) else result, modules.clock() - start


def record(app: object, run: Run, candidates: Mapping[str, torch.nn.Module]) -> dict[str, Recorded]:
    """Return the candidates that are called, other than by another. The first run lets them fill their caches."""
    called, recorders = dict(candidates), dict[str, Recorder]()
    for is_last in (False, True):
        with contextlib.ExitStack() as afterwards:
            thread = threading.local()
            for path, module in called.items():
                afterwards.callback((recorder := Recorder(path, module, thread)).remove)
                recorders[path] = recorder
            watches = {path: changes.Watch(module) for path, module in called.items()} if is_last else {}
            seconds = timed(app, run)[1] - sum(recorders[path].overhead for path in called)
            called = {path: module for path, module in called.items() if recorders[path].seconds}
            changed = {path for path, watch in watches.items() if watch.change()}
    return {path: _recorded(recorders[path], seconds, path in changed) for path in called}


def _recorded(recorder: Recorder, seconds: float, has_changed: bool) -> Recorded:
    fault, found = None if recorder.calls else recorder.fault, recorder.calls
    has_children = next(recorder.module.children(), None) is not None
    if found and has_children and 2 * sum(own.count for own in found) < recorder.count:
        fault = recorder.fault or _VARYING  # engines for its children may take all calls
    if has_changed and not fault:
        fault = "its weights, its attributes or the globals that it uses change while the application runs"
    elif layer := changes.foreign_hook(recorder.module):
        fault = f"its layer '{layer}' has a hook, which an engine would not call"
    found = [] if fault else found
    shares = [own.seconds / seconds for own in found]
    return Recorded(recorder.seconds / seconds, shares, found, fault, recorder.callers - {recorder.path})
