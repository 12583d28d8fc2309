"""Find all that can steer a module: its layers, their attributes, and the values that the user's code names."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pipeline.apps.modules import Patch
from pipeline.user import modules

DEEPEST, _MOST_ITEMS = 4, 1000  # levels of an attribute, and items of one container
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_PLACE = re.compile(r"(.*_)?(path|dir|commit_hash)|.*_version")  # as a text, it differs from machine to machine
_NO_SETTING = re.compile(
    r"(?!use_)(.*_)?(cached?|installed|device|device_map)|_?cached?_.*|_use_default_values|_.*object_hash",
    re.IGNORECASE,
)
Lookup = Callable[[], Any]


def is_from(code: object, *packages: str) -> bool:
    return str(getattr(code, "__module__", "")).startswith(packages)


@functools.cache
def is_a_users_module(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module.partition(".")[0] not in sys.stdlib_module_names and not (file and modules.is_installed(Path(file)))


def is_the_users(code: object) -> bool:
    """A decorator's function takes the `__module__` of the one that it wraps, and keeps its own globals."""
    home = code.__globals__.get("__name__") if inspect.isfunction(code) else getattr(code, "__module__", None)
    return is_a_users_module(home or "builtins")


def is_a_setting(name: object, value: object) -> bool:
    """No cache holds a lone float, so that counts under any name."""
    is_a_place = isinstance(value, str | Path | None) and _PLACE.fullmatch(str(name))
    return isinstance(value, float) or not (is_a_place or _NO_SETTING.fullmatch(str(name)))


def derived(module: torch.nn.Module) -> set[str]:
    """Return the weights that a hook of PyTorch's, such as weight_norm's, computes anew for each call."""
    return {
        getattr(hook, "name", "") for hook in module._forward_pre_hooks.values() if is_from(hook, "torch.nn.utils.")
    }


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    """A private dict in a library's layer is a memo, which a new process has not filled."""
    others, has_memos = _OF_EVERY_MODULE | derived(module), not any(map(is_the_users, type(module).__mro__))
    return {
        name: own
        for name, own in vars(module).items()
        if not (name in others or isinstance(own, Patch) or (has_memos and name[0] == "_" and type(own) is dict))
    }


@functools.cache
def _holds_settings(kind: Any) -> bool:
    """Whether an object's attributes may steer a module. Those of a library's tokenizer, say, do not."""
    if issubclass(kind, torch.nn.Module | torch.Tensor | type | enum.Enum):
        return False
    return is_the_users(kind) or bool(re.search(r"Config|Namespace|Attn.*Processor", kind.__name__))


def inside(value: Any) -> Any:
    """Return the container that holds a value's items or attributes, if it has one."""
    if isinstance(value, dict | list | tuple | set | deque):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    return getattr(value, "__dict__", None) if _holds_settings(type(value)) else None  # type: ignore[arg-type]


def slots(value: Any) -> dict[str, Lookup]:
    kinds = type(value).__mro__ if _holds_settings(type(value)) else ()  # type: ignore[arg-type]
    names = (name for kind in kinds for name, own in vars(kind).items() if inspect.ismemberdescriptor(own))
    return {name: functools.partial(getattr, value, name, None) for name in names}


def with_slots(value: Any) -> dict[str, Any] | None:
    """Return all attributes of an object, if some are in slots."""
    found = {name: lookup() for name, lookup in slots(value).items()}
    return found | getattr(value, "__dict__", {}) if found else None


def unwrapped(value: Any) -> Any:
    """Return the function of a property, or that within a library's decorators."""
    if isinstance(value, property | functools.cached_property):
        value = value.fget if isinstance(value, property) else value.func
    if inspect.ismethod(value) or inspect.isclass(value) or not inspect.isroutine(value):
        return value
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    return inspect.unwrap(value, stop=lambda own: inspect.isfunction(own) and is_the_users(own))


def named_by(code: Any) -> list[Lookup]:
    """Return a class's members, or the globals, the defaults and the closure of a function."""
    if inspect.isclass(code):
        return list(_members(code).values())
    if not inspect.isfunction(code):
        return []
    steps = list(_instructions(code.__code__))
    places = [(code.__globals__, step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]
    for value in [table.get(name) for table, name in places]:
        if inspect.ismodule(value) and is_a_users_module(value.__name__):
            places += [(vars(value), step.argval) for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    once = {(id(table), name): (table, name) for table, name in places if name in table}.values()
    found: list[Lookup] = [
        functools.partial(table.get, name) for table, name in once if is_a_setting(name, table[name])
    ]
    found += [functools.partial(getattr, code, name) for name in ("__defaults__", "__kwdefaults__")]
    return found + [functools.partial(_contents, cell) for cell in code.__closure__ or ()]


def _members(kind: type) -> dict[str, Lookup]:
    names = (name for name in sorted(vars(kind)) if not name.startswith("__") or name == "__call__")
    return {name: functools.partial(vars(kind).get, name) for name in names}


def _instructions(code: Any) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _contents(cell: Any) -> Any:
    with contextlib.suppress(ValueError):  # it has no value
        return cell.cell_contents
    return None


@dataclass
class State:
    """Where a module's values are held. `layers` also has those that PyTorch does not know of, as in a plain list."""

    layers: dict[int, torch.nn.Module] = field(default_factory=dict)
    containers: list[Any] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    code: dict[int, Any] = field(default_factory=dict)  # the user's functions and classes that `forward` can reach
    _named: set[str] = field(default_factory=lambda: {"forward", "__call__"})  # by that code
    _unnamed: list[tuple[str, Lookup]] = field(default_factory=list)  # the layers' other members

    @classmethod
    def of(cls, module: torch.nn.Module) -> State:
        (found := cls())._add([module], DEEPEST)
        while named := [own for own in found._unnamed if own[0] in found._named or "getattr" in found._named]:
            found._unnamed = [own for own in found._unnamed if own not in named]
            found._add_lookups((lookup for _, lookup in named), DEEPEST)
        return found

    def _add(self, values: Iterable[Any], depth: int) -> None:
        for value in map(unwrapped, list(values)):
            if isinstance(value, torch.nn.Module):
                self._add_layers([layer for layer in value.modules() if id(layer) not in self.layers])
            elif inspect.isfunction(value) or inspect.isclass(value):
                self._add_code(value)
            elif depth:
                self._add_lookups(slots(value).values(), depth - 1)
                if (own := inside(value)) is not None and len(own) <= _MOST_ITEMS:
                    self.containers.append(own)
                    self._add([type(value), *(own.values() if isinstance(own, dict) else own)], depth - 1)

    def _add_layers(self, layers: list[torch.nn.Module]) -> None:
        self.layers |= {id(layer): layer for layer in layers}
        for layer in layers:
            if not isinstance(layer, torch.jit.ScriptModule):
                self._add([*type(layer).__mro__, *attributes(layer).values()], DEEPEST)

    def _add_code(self, code: Any) -> None:
        """A layer's member counts once such code names it, or if it overrides one that a library may call."""
        if not is_the_users(code) or id(code) in self.code:
            return
        self.code[id(code)] = code
        if inspect.isfunction(code):
            self._named.update(step.argval for step in _instructions(code.__code__) if step.opcode in dis.hasname)
        if inspect.isclass(code) and issubclass(code, torch.nn.Module):
            libraries = (kind for kind in code.__mro__ if not (is_the_users(kind) or kind is torch.nn.Module))
            self._named.update(*map(vars, libraries))
            self._unnamed += _members(code).items()
        else:
            self._add_lookups(named_by(code), DEEPEST)

    def _add_lookups(self, lookups: Iterable[Lookup], depth: int) -> None:
        self.lookups += (lookups := list(lookups))
        self._add((lookup() for lookup in lookups), depth)
