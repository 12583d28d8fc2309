"""Tell whether a module is still the one that an engine was built from: quickly on each call, or in full by hashes."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import operator
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pipeline.apps import calls
from pipeline.apps.modules import Patch
from pipeline.files import hash_json
from pipeline.user import modules
from pipeline.user.python_hash import hash_source

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_NO_SETTING = re.compile(r"path|_dir|device|version|commit|^_.*(name|installed)", re.IGNORECASE)  # differ by machine
_VERSION = operator.attrgetter("_version")


def _own(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in vars(module).items() if name not in _OF_EVERY_MODULE)


def _is_settings(value: object) -> bool:
    return type(value).__name__.endswith(("Config", "Processor", "Processor2_0")) and hasattr(value, "__dict__")


class Watch:
    """Notices a new weight, one that is written in place, a new hook, another mode, and any attribute that is set."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._dicts: list[Any] = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
        self._lists: list[Any] = []
        for part in module.modules():
            own = [value for _, value in _own(part)]
            self._dicts += [vars(part), *(vars(part)[name] for name in (*_MEMBERS, *_HOOKS))]
            self._dicts += [value for value in own if type(value) is dict] + list(map(vars, filter(_is_settings, own)))
            self._lists += [value for value in own if type(value) in (list, set)]
        self._dicts = list({id(own): own for own in self._dicts}.values())
        modes = {part: part.training for part in module.modules()}
        for part in modes:  # an application may call `eval()` only before its first call
            vars(part)["training"] = False
        self._items = self._now()
        for part, mode in modes.items():
            vars(part)["training"] = mode
        self._tensors = [
            item for item in self._items if isinstance(item, torch.Tensor) and item.layout == torch.strided
        ]
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._states = self._of_tensors()
        self.weights = list(module.parameters())

    def _now(self) -> list[Any]:
        return list(itertools.chain(*map(dict.values, self._dicts), *self._lists))

    def _of_tensors(self) -> list[int]:
        return [*map(_VERSION, self._counted), *map(torch.Tensor.data_ptr, self._tensors)]

    def change(self) -> str | None:
        if len(now := self._now()) != len(self._items) or not all(map(operator.is_, now, self._items)):
            if len(now) != len(self._items) or not all(map(calls.is_same, now, self._items)):
                return "its hooks, its mode, its layers or its attributes have changed"
            self._items = now
        return None if self.has_its_weights() else "its weights have changed"

    def has_its_weights(self) -> bool:
        return self._of_tensors() == self._states


def foreign_hook(module: torch.nn.Module) -> str | None:
    """Return a layer with a hook, which an engine would not call. Those of PyTorch and Transformers only compute."""
    for path, part in itertools.islice(module.named_modules(), 1, None):
        for hook in itertools.chain(*(vars(part)[name].values() for name in _HOOKS)):
            if not getattr(hook, "__module__", "").startswith(("torch.nn.utils.", "transformers.")):
                return str(path)
    return None


def _of_tensor(tensor: torch.Tensor) -> list[Any]:
    plain = tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(plain.numpy().data).hexdigest()]


def _of_value(value: Any) -> Any:
    """Return None for what is no setting, such as a tokenizer."""
    if isinstance(value, torch.Tensor):
        return _of_tensor(value)
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [[str(key), _of_value(item)] for key, item in items if not _NO_SETTING.search(str(key))]
    if _is_settings(value):
        return [type(value).__name__, _of_value(dict(sorted(vars(value).items())))]
    return repr(value) if isinstance(value, int | float | str) else None


def _of_code(code: Any, seen: set[int]) -> Iterator[str]:
    """A library counts by its version. The user's code counts with the functions and the constants that it names."""
    if id(code := inspect.unwrap(code)) in seen:
        return
    seen.add(id(code))
    home = sys.modules.get(getattr(code, "__module__", None) or "")
    package, file = getattr(home, "__name__", "").partition(".")[0], getattr(home, "__file__", None)
    yield getattr(code, "__qualname__", type(code).__name__)
    if package == "torch" or package in sys.stdlib_module_names:
        return
    if file and modules.is_installed(Path(file)):
        yield str(getattr(sys.modules[package], "__version__", ""))
    elif inspect.isclass(code):
        for name, member in sorted(vars(code).items()):
            yield from () if name.startswith("__") and name != "__call__" else _of_named(member, seen)
    elif inspect.isfunction(code):
        try:
            yield hash_source(textwrap.dedent(inspect.getsource(code)).encode())
        except OSError:  # it was typed in
            yield repr([code.__code__.co_code, [own for own in code.__code__.co_consts if not inspect.iscode(own)]])
        names = list(_names(code.__code__))
        for value in (code.__globals__[name] for name in names if name in code.__globals__):
            for own in [vars(value)[n] for n in names if n in vars(value)] if inspect.ismodule(value) else [value]:
                yield from _of_named(own, seen)


def _names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _of_named(value: Any, seen: set[int]) -> Iterator[str]:
    value = getattr(value, "__func__", None) or (value.fget if isinstance(value, property) else value)
    if inspect.isfunction(value) or inspect.isclass(value):
        yield from _of_code(value, seen)
    elif isinstance(value, int | float | str | tuple | torch.Tensor):
        yield str(_of_value(value))


def fingerprint(module: torch.nn.Module) -> dict[str, str]:
    """Hash the weights, the code, and the layers' attributes by name. The device makes no difference."""
    found: dict[str, list[Any]] = defaultdict(list)
    seen: set[int] = set()
    for path, part in module.named_modules():
        tensors = (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))
        found["weights"] += [[path, name, _of_tensor(tensor)] for name, tensor in tensors]
        found["code"] += [
            path,
            type(part).__qualname__,
            *(s for kind in type(part).__mro__ for s in _of_code(kind, seen)),
        ]
        for name, value in _own(part):
            if inspect.isroutine(value):
                found["code"] += _of_named(value, seen)
            elif not (isinstance(value, Patch) or _NO_SETTING.search(name)) and (own := _of_value(value)) is not None:
                found[f"`{name}`"].append([path, own])
    return {name: hash_json(items)[:16] for name, items in found.items()}


def differences(built_from: dict[str, str], module: torch.nn.Module) -> list[str]:
    """An attribute that only one side has is a cache, which the first call fills."""
    return [name for name, digest in fingerprint(module).items() if built_from.get(name, digest) != digest]
