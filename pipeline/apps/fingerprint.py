"""Hash a module's weights, code and settings, to tell in any process whether an engine was built from it."""

from __future__ import annotations

import enum
import hashlib
import inspect
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.apps import state
from pipeline.files import hash_json
from pipeline.user.python_hash import hash_source


class _Walk(NamedTuple):
    reached: set[int]  # the code that `forward` can run. Any other counts by its source alone
    seen: set[int]  # the code and the layers that are hashed already


def _of_tensor(tensor: torch.Tensor) -> list[Any]:
    plain = tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(plain.numpy().data).hexdigest()]


def _name(key: object) -> str:
    """The text of a function holds its address."""
    return str(getattr(key, "__qualname__", key))


def _of_value(value: Any, walk: _Walk, depth: int = state.DEEPEST) -> Any:
    """What holds no settings counts by its class."""
    value = state.unwrapped(value)
    if isinstance(value, int | float | str | bytes | enum.Enum | np.generic | torch.dtype | None):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return _of_tensor(value)
    if isinstance(value, torch.nn.Module) and id(value) not in walk.seen:
        return _of_module(value, walk)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if (inspect.isroutine(value) and not inspect.ismethod(value)) or inspect.isclass(value):
        return list(_of_code(value, walk))
    own = state.with_slots(value) or state.inside(value)
    if own is None or not depth:
        return type(value).__name__
    items = own.items() if isinstance(own, dict) else enumerate(sorted(own, key=repr) if isinstance(own, set) else own)
    found = [[_name(key), _of_value(item, walk, depth - 1)] for key, item in items if state.is_a_setting(key, item)]
    return [
        *_of_code(type(value), walk),
        sorted(found, key=lambda pair: pair[0]) if own is not value else found,
    ]


def _of_code(code: Any, walk: _Walk) -> Iterator[Any]:
    """A library counts by its version. The user's code counts with the functions and the values that it names."""
    yield getattr(code, "__qualname__", type(code).__name__)
    package = (getattr(code, "__module__", None) or "builtins").partition(".")[0]
    if id(code) in walk.seen or package == "torch" or package in sys.stdlib_module_names:
        return
    walk.seen.add(id(code))
    if not state.is_the_users(code):
        yield str(getattr(sys.modules[package], "__version__", ""))
        return
    if inspect.isfunction(code):
        try:
            yield hash_source(textwrap.dedent(inspect.getsource(code.__code__)).encode())
        except OSError:  # it was typed in
            yield repr([code.__code__.co_code, [own for own in code.__code__.co_consts if not inspect.iscode(own)]])
    if id(code) in walk.reached:
        yield [_of_value(lookup(), walk) for lookup in state.named_by(code)]


def _of_module(module: torch.nn.Module, walk: _Walk) -> dict[str, str]:
    found: dict[str, list[Any]] = defaultdict(list)
    parts = [(path, part) for path, part in module.named_modules() if id(part) not in walk.seen]
    walk.seen.update(id(part) for _, part in parts)
    for path, part in parts:
        tensors = (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))
        found["weights"] += [[path, name, _of_tensor(own)] for name, own in tensors]
        if isinstance(part, torch.jit.ScriptModule):
            found["code"] += [path, getattr(part, "code", "")]
            continue
        found["code"] += [path, *(own for kind in type(part).__mro__ for own in _of_code(kind, walk))]
        for name, value in state.attributes(part).items():
            if state.is_a_setting(name, value):
                found[f"`{name}`"].append([path, _of_value(value, walk)])
    return {name: hash_json(items)[:16] for name, items in found.items()}


def of(module: torch.nn.Module) -> dict[str, str]:
    """Hash the weights, the code, and the layers' attributes by name. The device makes no difference."""
    return _of_module(module, _Walk(set(state.State.of(module).code), set()))


def differences(built_from: dict[str, str], found: dict[str, str]) -> list[str]:
    return [name for name in found | built_from if found.get(name) != built_from.get(name)]
