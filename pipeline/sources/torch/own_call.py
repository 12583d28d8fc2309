"""Hold our copy of a module to the user's own, and find what an engine could not do as that does."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from pipeline.data.difference import difference
from pipeline.data.probing import Run
from pipeline.errors import BadSetting, PipelineError
from pipeline.runtime.manifest import Arrays
from pipeline.sources.torch.assumptions import TO_PYTHON

_SAME = 1e-5
_ROUNDING = 1e-3  # a copy may lie otherwise in memory, and so take other kernels
_LISTED = 5
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


@contextlib.contextmanager
def borrowed(module: torch.nn.Module) -> Iterator[None]:
    """For the block, the module is in evaluation mode, on the CPU and not in half precision. Then it is as it was.

    It computes with copies of its tensors, so nothing that it does can reach its own.
    """
    values = [value for part in module.modules() for value in (vars(part), *vars(part).values())]
    holders: list[Any] = [value for value in values if type(value) in (dict, list, deque)]
    held = {
        id(item): item for own in holders for item in (own.values() if type(own) is dict else own) if _is_plain(item)
    }
    with contextlib.ExitStack() as afterwards:
        for holder in holders:
            afterwards.callback(holder.update if type(holder) is dict else holder.extend, holder.copy())
            afterwards.callback(holder.clear)
        for tensor in held.values():
            afterwards.callback(_set_data, tensor, tensor.data)
            dtype = torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
            with torch.inference_mode(tensor.is_inference()):
                _set_data(tensor, tensor.data.to("cpu", dtype, copy=True))
        module.eval()
        yield


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = data


def _is_plain(value: object) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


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


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Return the buffers, and the tensors, numbers and texts in the other attributes."""
    found: dict[str, Any] = dict(module.named_buffers())
    for path, part in module.named_modules():
        for name, value in ((name, value) for name, value in vars(part).items() if name not in _OF_EVERY_MODULE):
            for keys, item in _pytree.tree_flatten_with_path(value)[0]:
                if isinstance(item, torch.Tensor | int | float | str) and not isinstance(item, torch.nn.Parameter):
                    found[f"{path}.{name}".lstrip(".") + _pytree.keystr(keys)] = item
    return found


def _memory(module: torch.nn.Module) -> dict[str, Any]:
    return {name: item.detach().clone() if torch.is_tensor(item) else item for name, item in attributes(module).items()}


def _equal(one: Any, other: Any) -> bool:
    if not (torch.is_tensor(one) and torch.is_tensor(other)):
        return type(one) is type(other) and (one == other or one != one)
    if one.layout != torch.strided or one.is_quantized:
        return True
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())


def constants(
    call: Callable[[Mapping[str, Any]], Arrays], values: Mapping[str, Any], stated: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """Return the Python values that cannot be inputs, and the names of the rest. `call` runs the model."""
    numbers = [name for name, value in values.items() if isinstance(value, int | float) and name not in stated]
    found = {name: value for name, value in values.items() if name not in numbers}
    try:
        usual = call(values) if numbers else {}
    except Exception:  # it needs them as tensors
        return found, []
    for name in numbers:
        if _works_as_a_tensor(call, values, name):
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
                f"'{name}' decides a branch or a loop in Python, or acts otherwise as a tensor, so it cannot be an "
                "input. To build for "
                f"{name}={values[name]!r} alone, and refuse calls with another value, set `constants: [{name}]`.",
            )
    return found, [name for name in numbers if name not in found]


def _works_as_a_tensor(call: Callable[[Mapping[str, Any]], Arrays], values: Mapping[str, Any], name: str) -> bool:
    uses: list[str] = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            uses.append(getattr(func, "__name__", ""))
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            return result.as_subclass(torch.Tensor) if isinstance(result, cls) and result.dim() else result

    given = values[name]
    for value in (given, not given) if isinstance(given, bool) else (given, given + 1):
        try:
            wanted = call({**values, name: value})
        except Exception:  # the model does not take the other value
            continue
        try:
            if difference(call({**values, name: torch.tensor(value).as_subclass(Watched)}), wanted, _SAME):
                return False
        except Exception:
            return False
    return TO_PYTHON.isdisjoint(uses) and bool(uses or not isinstance(given, bool))
