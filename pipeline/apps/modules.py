"""Find the modules that an application holds, and take the place of their `forward`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pipeline.errors import BadSetting, suggest
from pipeline.user import seeds

SELF = "self"  # the path of an application that is a module itself
_DEEPEST = 4  # objects and containers, between an application and a module


def every(app: object) -> dict[str, torch.nn.Module]:
    """Return each module once, by its shortest attribute path."""
    found: dict[str, torch.nn.Module] = {}
    seen: set[int] = set()
    level: list[tuple[str, Any]] = [("", app)]
    for _ in range(_DEEPEST + 1):
        deeper = []
        for path, value in (pair for pair in level if id(pair[1]) not in seen):
            if isinstance(value, torch.nn.Module):
                new = {name or SELF: own for name, own in value.named_modules(prefix=path) if id(own) not in seen}
                found |= new
                seen.update(map(id, new.values()))
            else:
                seen.add(id(value))
                deeper += [(f"{path}.{key}".lstrip("."), item) for key, item in _held(value) if _may_hold(item)]
        level = deeper
    return found


def _may_hold(value: object) -> bool:
    return isinstance(value, dict | list | tuple) or hasattr(value, "__dict__")


def _held(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        yield from value.items() if isinstance(value, dict) else enumerate(value)
    elif not (inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)):
        yield from getattr(value, "__dict__", {}).items()


def at(modules: Mapping[str, torch.nn.Module], path: str, setting: str = "module") -> torch.nn.Module:
    if path not in modules:
        tops = [name for name in modules if name.count(".") <= path.count(".")]
        raise BadSetting((setting,), f"the application has no module '{path}'. {suggest(path, tops)}")
    return modules[path]


def device_of(module: torch.nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())), None)


def clock() -> float:
    """Return the time, once the GPU has done all that it was given."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return time.perf_counter()


class Patch:
    """Stands for one method of a module. The module keeps its class, its weights and its hooks."""

    def __init__(self, module: torch.nn.Module, name: str = "forward") -> None:
        self.module, self.original, self._had_own = module, getattr(module, name), name in vars(module)
        self._name, self.is_removed = name, False
        self.__wrapped__ = self.original  # Transformers reads the signature
        vars(module)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A copy of the module gets its own method, and not one that computes with the original's weights."""
        if self._had_own:
            return functools.partial, (self.original,)
        return functools.partial, (getattr(type(self.module), self._name), self.module)

    def remove(self) -> None:
        self.is_removed = True
        if vars(self.module).get(self._name) is self:
            del vars(self.module)[self._name]
            if self._had_own:
                vars(self.module)[self._name] = self.original


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Give the block the same random numbers each time, and the caller their own again afterwards."""
    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())  # type: ignore[no-untyped-call]
    with seeds.kept(), torch.random.fork_rng(devices=gpus):
        seeds.seed()
        if gpus:
            torch.cuda.manual_seed_all(0)
        yield
