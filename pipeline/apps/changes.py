"""Tell quickly, on each call, whether a module has changed since its engine was attached."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import numpy as np
import torch

from pipeline.apps import calls, state

WEIGHTS_CHANGED = "its weights have changed"
_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LARGEST_ARRAY = 1 << 16  # bytes. NumPy does not count the writes to an array, so each call reads it
_VERSION = operator.attrgetter("_version")


class Watch:
    """Notices a new weight, one that is written in place, a new hook, another mode, and any attribute that is set."""

    def __init__(self, module: torch.nn.Module) -> None:
        held = state.State.of(module)
        found, self._lookups = [*_global_hooks(), *held.containers], held.lookups
        self._with_derived: list[tuple[dict[str, Any], set[str]]] = []  # attributes, and the names not to watch
        for part in held.layers.values():
            if isinstance(part, torch.jit.ScriptModule):
                found.append(list(part.parameters()))
                continue
            found += [vars(part)[name] for name in (*_MEMBERS, *_HOOKS)]
            if derived := state.derived(part):
                self._with_derived.append((vars(part), derived))
            else:
                found.append(vars(part))
        found = list({id(own): own for own in found if not isinstance(own, tuple)}.values())
        self._empty = [own for own in found if not own]  # most are, and these are quicker to check
        self._views = [dict.values(own) if isinstance(own, dict) else own for own in found if own]
        modes = {part: part.training for part in module.modules() if "training" in vars(part)}
        for part in modes:  # an application may call `eval()` only before its first call
            vars(part)["training"] = False
        self._items = self._now()
        for part, mode in modes.items():
            vars(part)["training"] = mode
        self._tensors = [own for own in self._items if isinstance(own, torch.Tensor) and own.layout == torch.strided]
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._arrays = [own for own in self._items if isinstance(own, np.ndarray) and own.nbytes <= _LARGEST_ARRAY]
        self._states = self._of_tensors()
        self.weights, self.layers = list(module.parameters()), set(held.layers)

    def _now(self) -> list[Any]:
        others = (own for items, derived in self._with_derived for name, own in items.items() if name not in derived)
        return functools.reduce(
            operator.iadd, self._views, [any(self._empty), *others, *(own() for own in self._lookups)]
        )

    def _of_tensors(self) -> list[object]:
        arrays = map(np.ndarray.tobytes, self._arrays)
        return [*map(_VERSION, self._counted), *map(torch.Tensor.data_ptr, self._tensors), *arrays]

    def change(self) -> str | None:
        if len(now := self._now()) != len(self._items) or not all(map(operator.is_, now, self._items)):
            if len(now) != len(self._items) or not all(map(calls.is_same, now, self._items)):
                return "its hooks, its mode, its layers or its attributes have changed"
            self._items = now
        return None if self._of_tensors() == self._states else WEIGHTS_CHANGED


def _global_hooks() -> list[Any]:
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]


def foreign_hook(module: torch.nn.Module) -> str | None:
    """Return a layer with a hook, which an engine would not call. Those of PyTorch and Transformers only compute."""
    paths = {id(part): path for path, part in module.named_modules()}
    for part in itertools.islice(state.State.of(module).layers.values(), 1, None):
        for hook in itertools.chain(*(own.values() for own in (*_global_hooks(), *(getattr(part, n) for n in _HOOKS)))):
            if not state.is_from(hook, "torch.nn.utils.", "transformers."):
                return str(paths.get(id(part), type(part).__name__))
    return None
