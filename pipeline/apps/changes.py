"""Tell whether a module is still the one that an engine was built from: quickly on each call, or in full by hashes."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import inspect
import itertools
import operator
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.apps import calls
from pipeline.apps.modules import Patch
from pipeline.files import hash_json
from pipeline.user import modules
from pipeline.user.python_hash import hash_source

WEIGHTS_CHANGED = "its weights have changed"
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_PLACE = re.compile(r"(.*_)?(path|dir|version|commit_hash)")  # as a text, it differs from machine to machine
_NO_SETTING = re.compile(
    r"(?!use_)(.*_)?(cached?|installed|device|device_map)|_?cached?_.*|_use_default_values|_.*object_hash"
)
_DEEPEST, _MOST_WATCHED = 4, 1000  # levels of an attribute, and items of one container
_VERSION = operator.attrgetter("_version")


def _derived(module: torch.nn.Module) -> set[str]:
    """Return the weights that a hook of PyTorch's, such as weight_norm's, computes anew for each call."""
    return {
        getattr(hook, "name", "") for hook in module._forward_pre_hooks.values() if _is_from(hook, "torch.nn.utils.")
    }


def _is_from(code: object, *packages: str) -> bool:
    return str(getattr(code, "__module__", "")).startswith(packages)


def _own(module: torch.nn.Module) -> dict[str, Any]:
    others = _OF_EVERY_MODULE | _derived(module)
    return {name: own for name, own in vars(module).items() if name not in others and not isinstance(own, Patch)}


@functools.cache
def _holds_settings(kind: Any) -> bool:
    """Whether an object's attributes may steer a module. Those of a library's tokenizer, say, do not."""
    if issubclass(kind, torch.nn.Module | torch.Tensor | type | enum.Enum):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_the_users = kind.__module__ != "builtins" and not (file and modules.is_installed(Path(file)))
    return is_the_users or bool(re.search(r"Config|Namespace|Attn.*Processor", kind.__name__))


def _inside(value: Any) -> Any:
    """Return the container that holds a value's items or attributes, if it has one."""
    if isinstance(value, dict | list | tuple | set):
        return value
    return getattr(value, "__dict__", None) if _holds_settings(type(value)) else None  # type: ignore[arg-type]


def _containers(values: Iterable[Any], depth: int = _DEEPEST) -> Iterator[Any]:
    for own in map(_inside, values if depth else ()):
        if own is not None and len(own) <= _MOST_WATCHED:
            yield own
            yield from _containers(own.values() if isinstance(own, dict) else own, depth - 1)


class Watch:
    """Notices a new weight, one that is written in place, a new hook, another mode, and any attribute that is set."""

    def __init__(self, module: torch.nn.Module) -> None:
        found: list[Any] = [*_global_hooks()]
        self._with_derived: list[tuple[dict[str, Any], set[str]]] = []  # attributes, and the names not to watch
        for part in module.modules():
            if isinstance(part, torch.jit.ScriptModule):
                found.append(list(part.parameters()))
                continue
            found += [vars(part)[name] for name in (*_MEMBERS, *_HOOKS)]
            if derived := _derived(part):
                self._with_derived.append((vars(part), derived))
            else:
                found.append(vars(part))
            found += _containers(_own(part).values())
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
        self._states = self._of_tensors()
        self.weights, self.layers = list(module.parameters()), set(map(id, module.modules()))

    def _now(self) -> list[Any]:
        others = (own for items, derived in self._with_derived for name, own in items.items() if name not in derived)
        return functools.reduce(operator.iadd, self._views, [any(self._empty), *others])

    def _of_tensors(self) -> list[int]:
        return [*map(_VERSION, self._counted), *map(torch.Tensor.data_ptr, self._tensors)]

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
    for path, part in itertools.islice(module.named_modules(), 1, None):
        for hook in itertools.chain(*(own.values() for own in (*_global_hooks(), *(getattr(part, n) for n in _HOOKS)))):
            if not _is_from(hook, "torch.nn.utils.", "transformers."):
                return str(path)
    return None


def _of_tensor(tensor: torch.Tensor) -> list[Any]:
    plain = tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(plain.numpy().data).hexdigest()]


def _is_a_setting(name: object, value: object) -> bool:
    is_a_place = isinstance(value, str | Path | None) and _PLACE.fullmatch(str(name))
    return not (is_a_place or _NO_SETTING.fullmatch(str(name)))


def _of_value(value: Any, seen: set[int], depth: int = _DEEPEST) -> Any:
    """`seen` has the code that is hashed already. What holds no settings counts by its class."""
    value = getattr(value, "__func__", None) or (value.fget if isinstance(value, property) else value)
    if isinstance(value, int | float | str | bytes | enum.Enum | np.generic | torch.dtype | None):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return _of_tensor(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if inspect.isroutine(value) or inspect.isclass(value):
        return list(_of_code(value, seen))
    own = [value.func, value.args, value.keywords] if isinstance(value, functools.partial) else _inside(value)
    if own is None or not depth:
        return type(value).__name__
    items = own.items() if isinstance(own, dict) else enumerate(sorted(own, key=repr) if isinstance(own, set) else own)
    found = [[str(key), _of_value(item, seen, depth - 1)] for key, item in items if _is_a_setting(key, item)]
    return [*_of_code(type(value), seen), sorted(found, key=lambda pair: pair[0]) if own is not value else found]


def _of_code(code: Any, seen: set[int]) -> Iterator[Any]:
    """A library counts by its version. The user's code counts with the functions and the values that it names."""
    yield getattr(code := inspect.unwrap(code), "__qualname__", type(code).__name__)
    home = sys.modules.get(getattr(code, "__module__", None) or "")
    package, file = getattr(home, "__name__", "").partition(".")[0], getattr(home, "__file__", None)
    if id(code) in seen or package == "torch" or package in sys.stdlib_module_names:
        return
    seen.add(id(code))
    if file and modules.is_installed(Path(file)):
        yield str(getattr(sys.modules[package], "__version__", ""))
    elif inspect.isclass(code):
        members = sorted(vars(code).items())
        yield [_of_value(own, seen) for name, own in members if not name.startswith("__") or name == "__call__"]
    elif inspect.isfunction(code):
        try:
            yield hash_source(textwrap.dedent(inspect.getsource(code)).encode())
        except OSError:  # it was typed in
            yield repr([code.__code__.co_code, [own for own in code.__code__.co_consts if not inspect.iscode(own)]])
        names = list(_names(code.__code__))
        for value in (code.__globals__[name] for name in names if name in code.__globals__):
            if not inspect.ismodule(value):
                yield _of_value(value, seen)
            elif (file := getattr(value, "__file__", None)) and not modules.is_installed(Path(file)):
                yield [_of_value(vars(value)[name], seen) for name in names if name in vars(value)]
        for cell in code.__closure__ or ():
            with contextlib.suppress(ValueError):  # it has no value
                yield _of_value(cell.cell_contents, seen)


def _names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def fingerprint(module: torch.nn.Module) -> dict[str, str]:
    """Hash the weights, the code, and the layers' attributes by name. The device makes no difference."""
    found: dict[str, list[Any]] = defaultdict(list)
    seen: set[int] = set()
    for path, part in module.named_modules():
        tensors = (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))
        found["weights"] += [[path, name, _of_tensor(own)] for name, own in tensors]
        if isinstance(part, torch.jit.ScriptModule):
            found["code"] += [path, getattr(part, "code", "")]
            continue
        found["code"] += [path, *(own for kind in type(part).__mro__ for own in _of_code(kind, seen))]
        for name, value in _own(part).items():
            if _is_a_setting(name, value):
                found[f"`{name}`"].append([path, _of_value(value, seen)])
    return {name: hash_json(items)[:16] for name, items in found.items()}


def differences(built_from: dict[str, str], module: torch.nn.Module) -> list[str]:
    found = fingerprint(module)
    return [name for name in found | built_from if found.get(name) != built_from.get(name)]
