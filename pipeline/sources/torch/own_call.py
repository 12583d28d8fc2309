"""Hold our copy of a module to the user's own, and find what an engine could not do as that does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pipeline.checks.soundness import Run, difference
from pipeline.errors import BadSetting, PipelineError
from pipeline.runtime.manifest import Arrays
from pipeline.sources.torch.assumptions import TO_PYTHON

_SAME = 1e-5
_ROUNDING = 1e-3  # a copy may lie otherwise in memory, and so take other kernels
_LISTED = 5


@contextlib.contextmanager
def borrowed(module: torch.nn.Module) -> Iterator[None]:
    """For the block, the module is in evaluation mode, on the CPU and not in half precision. Then it is as it was.

    It computes with copies of its tensors, so nothing that it does can reach its own.
    """
    tables = [(table, dict(table)) for part in module.modules() for table in _tables(part)]
    held = {id(value): value for _, entries in tables for value in entries.values() if _is_plain(value)}
    with contextlib.ExitStack() as afterwards:
        for table, entries in tables:
            afterwards.callback(table.update, entries)
            afterwards.callback(table.clear)
        for tensor in held.values():
            afterwards.callback(setattr, tensor, "data", tensor.data)
            is_half = tensor.dtype in (torch.float16, torch.bfloat16)
            tensor.data = tensor.data.to("cpu", torch.float32 if is_half else None, copy=True)
        module.eval()
        yield


def _tables(part: torch.nn.Module) -> list[dict[str, Any]]:
    own = [value for value in vars(part).values() if type(value) is dict]
    return [vars(part), *own]


def _is_plain(value: object) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_inference()  # type: ignore[attr-defined]


def refuse_if_different(original: torch.nn.Module, run: Run, example: Arrays, of_the_copy: Arrays) -> None:
    with borrowed(original):
        fault = difference(of_the_copy, own := run(example), _ROUNDING)
        is_random = fault and difference(run(example), own, _ROUNDING)  # which a later step names
    if fault and not is_random:
        raise PipelineError(
            f"A copy of the model does not compute what the model does: {fault}. A hook, a closure or a global must "
            "still refer to the original. Pass 'file.py:function' that builds the model, which needs no copy."
        )


def refuse_state(module: torch.nn.Module, run: Run, example: Arrays, first: Arrays) -> None:
    """`first` is the result of the one call so far. A cache changes too, but leaves results as they are."""
    before = _memory(module)
    other = {name: np.asarray(a / 2 + 1, a.dtype) if a.dtype.kind == "f" else a for name, a in example.items()}
    with contextlib.suppress(Exception):  # the model need not take it
        run(other)
    between = _memory(module)
    if not (changed := [name for name, value in between.items() if not _equal(value, before.get(name))]):
        return
    again = run(example)
    after, buffers = _memory(module), dict(module.named_buffers())
    drifts = any(name in buffers and not _equal(after[name], before.get(name)) for name in changed)
    if drifts or difference(again, first, 0):
        raise BadSetting(
            ("state",),
            f"the model keeps state between calls, in {', '.join(changed[:_LISTED])}, and an engine keeps none of its "
            "own. Let `forward` take that state and return the new one, and name the pair here; or stop updating it "
            "in evaluation mode.",
        )


def _memory(module: torch.nn.Module) -> dict[str, Any]:
    """Copy the buffers, and the attributes that are tensors or numbers."""
    found: dict[str, Any] = dict(module.named_buffers())
    for path, part in module.named_modules():
        for name, value in vars(part).items():
            items = value if type(value) in (list, tuple) else [value]
            for number, item in enumerate(items):
                if isinstance(item, torch.Tensor | int | float) and not isinstance(item, torch.nn.Parameter):
                    found[f"{path}.{name}".lstrip(".") + f"[{number}]" * (items is value)] = item
    return {name: value.detach().clone() if torch.is_tensor(value) else value for name, value in found.items()}


def _equal(one: Any, other: Any) -> bool:
    if not (torch.is_tensor(one) and torch.is_tensor(other)):
        return type(one) is type(other) and (one == other or one != one)
    if one.layout != torch.strided or one.is_quantized:
        return True
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())


def constants(
    call: Callable[[Mapping[str, Any]], Arrays], values: Mapping[str, Any], stated: Sequence[str]
) -> dict[str, Any]:
    """Return the Python values of a feed that cannot be inputs. `call` runs the model with other such values."""
    numbers = [name for name, value in values.items() if isinstance(value, int | float) and name not in stated]
    found = {name: value for name, value in values.items() if name not in numbers}
    try:
        usual = call(values) if numbers else {}
    except Exception:  # it needs them as tensors
        return found
    for name in numbers:
        if _works_as_a_tensor(call, values, name, usual):
            continue
        found[name], other = values[name], not values[name] if isinstance(values[name], bool) else values[name] + 1
        try:
            changed = call({**values, name: other})
        except Exception:
            continue
        # A flag such as `return_dict` or `output_attentions` only chooses which results are returned.
        pairs = zip(changed.values(), usual.values(), strict=False)
        if len(changed) == len(usual) and any(difference({"": got}, {"": want}, _SAME) for got, want in pairs):
            raise BadSetting(
                ("constants",),
                f"'{name}' decides a branch or a loop in Python, so it cannot be an input of the engine. To build for "
                f"{name}={values[name]!r} alone, and refuse calls with another value, set `constants: [{name}]`.",
            )
    return found


def _works_as_a_tensor(
    call: Callable[[Mapping[str, Any]], Arrays], values: Mapping[str, Any], name: str, usual: Arrays
) -> bool:
    uses: list[str] = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            uses.append(getattr(func, "__name__", ""))
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            return result.as_subclass(torch.Tensor) if isinstance(result, cls) and result.dim() else result

    try:
        result = call({**values, name: torch.tensor(values[name]).as_subclass(Watched)})
    except Exception:
        return False
    return bool(uses) and TO_PYTHON.isdisjoint(uses) and not difference(result, usual, _SAME)
