"""Take the arguments and the result of a call apart, into tensors and a form, and put them together again.

A form is nested tuples. It holds all else: the containers, their classes, the constants, and each tensor's dtype.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
import sys
from collections import OrderedDict, UserDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pipeline.apps import state
from pipeline.errors import PipelineError

Form = tuple[Any, ...]
_PLAIN = frozenset([type(None), bool, int, float, str])
_HALVES = ("torch.float16", "torch.bfloat16")
_DEEPEST = 12


class Unsupported(PipelineError):
    """A call holds or does something that an engine could not."""


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


@functools.cache
def _kind_of(kind: Any) -> str | None:
    if kind in (tuple, list, dict, OrderedDict, torch.Size) or issubclass(kind, UserDict):
        return "mapping" if issubclass(kind, Mapping) else "sequence"
    if (issubclass(kind, tuple) and hasattr(kind, "_fields")) or (
        issubclass(kind, dict) and dataclasses.is_dataclass(kind)
    ):
        return "record"
    is_plain = kind.__new__ is object.__new__ and not any(vars(base).get("__slots__") for base in kind.__mro__)
    return "object" if is_plain and kind is not object and not issubclass(kind, torch.nn.Module) else None


def _items(value: Any, kind: str) -> dict[Any, Any]:
    if kind == "record":
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in (*names, *(value if isinstance(value, dict) else ()))}
    return dict(enumerate(value) if kind == "sequence" else value if kind == "mapping" else vars(value))


class Pieces:
    """The tensors and the containers of some values, in order. A result's may refer to those of the `given`."""

    def __init__(self, given: Pieces | None = None) -> None:
        self.tensors: list[torch.Tensor] = []
        self.paths: list[tuple[Any, ...]] = []
        self.containers: list[tuple[Any, str, dict[Any, Any]]] = []  # each with its kind, and its items as they were
        self._known: dict[int, Form] = {key: ("given", *form) for key, form in given._known.items()} if given else {}

    def form(self, value: Any, path: tuple[Any, ...] = ()) -> Form:
        kind: Any = type(value)
        if kind in _PLAIN:
            return kind.__name__, value
        if known := self._known.get(id(value)):
            return known
        if isinstance(value, torch.Tensor):
            self._known[id(value)] = "same tensor", len(self.tensors)
            self.tensors.append(value)
            self.paths.append(path)
            return "tensor", str(value.dtype), value.dim()
        if kind is torch.device or kind is torch.dtype:
            return ("device",) if kind is torch.device else ("dtype", str(value))
        if isinstance(value, type | enum.Enum):
            return ("class", _name(value)) if isinstance(value, type) else ("member", _name(kind), value.name)
        if not (own := _kind_of(kind)) or len(path) > _DEEPEST:
            raise Unsupported(f"its call holds a {kind.__name__} in {'.'.join(map(str, path)) or 'the result'}")
        items = _items(value, own)
        form = own, _name(kind), self.forms(items, path)
        if not isinstance(value, tuple):
            self._known[id(value)] = "same container", len(self.containers)
            self.containers.append((value, own, items))
        return form

    def forms(self, items: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Form:
        if not _PLAIN.issuperset(map(type, items)):
            raise Unsupported(f"its call holds a dict whose keys are objects, in {'.'.join(map(str, path))}")
        return tuple([(key, self.form(item, (*path, key))) for key, item in items.items()])

    def names(self, parameters: Sequence[str] = ()) -> list[str]:
        """Name each tensor by where it lies. `parameters` names the positional arguments."""
        found: list[str] = []
        for first, *rest in (path or ("output",) for path in self.paths):
            first = first if isinstance(first, str) else dict(enumerate(parameters)).get(first, f"item_{first}")
            name = re.sub(r"\W", "_", "_".join(map(str, (first, *rest))))
            found.append(f"{name}_{len(found)}" if name in found else name)
        return found


def of_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Form, Pieces]:
    pieces = Pieces()
    return pieces.forms({**dict(enumerate(args)), **dict(sorted(kwargs.items()))}), pieces


def of_result(result: Any, given: Pieces) -> tuple[Form, Pieces]:
    """The form has the result, and then what the call has changed in its arguments, as in a KV cache."""
    pieces = Pieces(given)
    form = pieces.form(result)
    return (form, tuple((number, pieces.forms(items)) for number, items in _changed(given))), pieces


def _changed(given: Pieces) -> Iterator[tuple[int, dict[Any, Any]]]:
    for number, (container, kind, before) in enumerate(given.containers):
        now = _items(container, kind)
        if list(now) != list(before) or not all(map(is_same, now.values(), before.values())):
            yield number, now


def is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _PLAIN and bool(one == other))


def in_float32(form: Any) -> Any:
    """Return the form that the same call has on a float32 copy of its module."""
    if not isinstance(form, tuple):
        return form
    if form[:1] in (("tensor",), ("dtype",)) and form[1] in _HALVES:
        return form[0], "torch.float32", *form[2:]
    return tuple(map(in_float32, form))


def from_json(form: Any) -> Any:
    return tuple(map(from_json, form)) if isinstance(form, list | tuple) else form


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))  # type: ignore[no-any-return]


def as_imported(form: Any, module: torch.nn.Module) -> Any:
    """Name the user's classes as this process has them. A file may have run as a script, and now be imported."""
    classes = {_name(own): own for own in state.State.of(module).code.values() if isinstance(own, type)}
    names = {own.__qualname__: name for name, own in classes.items()}

    def renamed(own: Any) -> Any:
        if isinstance(own, str) and own not in classes:
            file, _, inner = own.partition(":")
            return names[inner] if inner in names and state.is_a_users_module(file) else own
        return tuple(map(renamed, own)) if isinstance(own, tuple) else own

    return renamed(form)


def _class_named(name: str) -> Any:
    """A form may come from a file, so this imports nothing."""
    module, _, inner = name.partition(":")
    try:
        found = functools.reduce(getattr, inner.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        found = None
    if not isinstance(found, type):
        raise Unsupported(f"its call holds a {inner}, which is no class of an imported module")
    return found


class Assembly:
    """Puts values together from their forms. The tensors come in the order in which `Pieces` has found them."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device, given: Pieces | None = None) -> None:
        self._left, self._device, self._given = iter(tensors), device, given or Pieces()
        self._tensors: list[torch.Tensor] = []
        self._containers: list[Any] = []

    def value(self, form: Form) -> Any:
        match form:
            case ("tensor", dtype, _):
                tensor, dtype = next(self._left), dtype_named(dtype)
                is_right = tensor.dtype == dtype and tensor.device == self._device
                self._tensors.append(tensor if is_right else tensor.to(self._device, dtype))
                return self._tensors[-1]
            case ("same tensor" | "same container" as kind, number):
                return (self._tensors if kind == "same tensor" else self._containers)[number]
            case ("given", kind, number):
                return self._given.tensors[number] if kind == "same tensor" else self._given.containers[number][0]
            case ("sequence" | "mapping" | "record" | "object" as kind, name, forms):
                return self._container(kind, _class_named(name), self.values(forms))
            case ("device",):
                return self._device
            case ("dtype", name):
                return dtype_named(name)
            case ("class", name):
                return _class_named(name)
            case ("member", name, member):
                return _class_named(name)[member]
        return form[1]

    def values(self, forms: Form) -> dict[Any, Any]:
        return {key: self.value(form) for key, form in forms}

    def _container(self, kind: str, class_: Any, items: dict[Any, Any]) -> Any:
        if _kind_of(class_) != kind:
            raise Unsupported(f"its call holds a {class_.__name__}, which is no {kind}")
        if kind == "object":
            vars(made := object.__new__(class_)).update(items)
        else:
            made = class_(**items) if kind == "record" else class_(items if kind == "mapping" else list(items.values()))
        if not isinstance(made, tuple):
            self._containers.append(made)
        return made

    def arguments(self, form: Form) -> tuple[list[Any], dict[str, Any]]:
        values = self.values(form)
        return [values.pop(key) for key in list(values) if isinstance(key, int)], values

    def result(self, form: Form) -> Any:
        """Also change the given arguments, as the call would have."""
        result = self.value(form[0])
        for number, forms in form[1]:
            (container, kind, _), items = self._given.containers[number], self.values(forms)
            if kind == "record":
                for key in (key for key, item in items.items() if item is not None):
                    setattr(container, key, items[key])
            else:
                (own := vars(container) if kind == "object" else container).clear()
                own.extend(items.values()) if kind == "sequence" else own.update(items)
        return result
