"""What each of PyTorch's exporters assumes or drops without a word."""

from __future__ import annotations

import contextlib
import linecache
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

from pipeline.data.guards import FUNCTIONS, Condition
from pipeline.runtime.manifest import Tensor
from pipeline.user import modules

TO_PYTHON = frozenset(("__bool__", "__index__", "__int__", "__float__", "item", "tolist", "numpy", "__array__"))
_ONLY_SHAPES = ("size", "__len__", "numel", "dim", "_shape_as_tensor", "zeros_like", "ones_like", "full_like")
_ASSIGNMENTS = ("copy_", "fill_", "zero_")  # the exporter follows these through a slice


def guards(program: Any, inputs: Sequence[Tensor]) -> list[Condition]:
    """Return the conditions on the dynamic axes under which dynamo has traced the model."""
    names = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in names]
    sizes: list[tuple[Any, Any]] = [
        (size.node, axis)
        for example, tensor in zip(examples, inputs, strict=True)
        for size, axis in zip(example.shape, tensor.shape, strict=True)
        if isinstance(size, torch.SymInt)
    ]
    if not sizes:
        return []
    known = sizes[0][0].shape_env
    axes = {node._expr: axis for node, axis in sizes if node._expr.is_Symbol}
    assumed = [guard.expr for group in (known.guards, *known.deferred_runtime_asserts.values()) for guard in group]
    for symbol in axes:
        ends = known.var_to_range[symbol]
        assumed += [sympy.Ge(symbol, ends.lower, evaluate=False), sympy.Le(symbol, ends.upper, evaluate=False)]
    found: list[Condition] = [
        ["Equality", axis, _condition(node.expr, axes)] for node, axis in sizes if node.expr != node._expr
    ]
    found += [_condition(part, axes) for whole in assumed for part in sympy.And.make_args(whole)]
    return list({str(each): each for each in found if isinstance(each, list) and None not in each}.values())


def _condition(expression: Any, axes: dict[Any, Any]) -> Condition | None:
    """None stands for one that is not about the inputs' sizes alone."""
    if expression.is_Symbol:
        return axes.get(expression)
    if expression.is_Rational or expression.is_Float:
        return float(expression)
    name, terms = type(expression).__name__, [_condition(term, axes) for term in expression.args]
    return [name, *terms] if name in FUNCTIONS and None not in terms else None


class Audit(TorchFunctionMode):
    """Watch the TorchScript tracer, and note the model's lines that its export gets wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.on_data: list[str] = []  # where values that come from the inputs go to Python
        self.on_sizes: list[str] = []  # where sizes do
        self.lost_writes: list[str] = []
        self._from_inputs = WeakIdKeyDictionary()
        self._versions: Any = WeakIdKeyDictionary()  # a tensor's differs if it was since written through an alias
        self._writers: dict[int, str | None] = {}  # by storage

    @contextlib.contextmanager
    def of(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        for tensor in inputs:
            self._from_inputs[tensor] = True
        with self:
            yield

    def read(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            is_outdated = self._versions.get(tensor, tensor._version) != tensor._version
            if is_outdated and (line := self._writers.get(tensor.untyped_storage().data_ptr())):
                self.lost_writes.append(line)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), _tensors((args, kwargs))
        before = [tensor._version for tensor in given]
        result = func(*args, **(kwargs or {}))
        if name in ("__get__", *_ONLY_SHAPES) and not (name == "__get__" and _is_alias(result, given)):
            return result
        is_data = any(tensor in self._from_inputs for tensor in given) and not name.startswith("new_")
        if name in TO_PYTHON and (line := _models_line()):
            (self.on_data if is_data else self.on_sizes).append(line)
        written = [tensor for tensor, version in zip(given, before, strict=True) if tensor._version != version]
        if made := _tensors(result):
            self.read([tensor for tensor in given if not any(tensor is other for other in written)])
        for tensor in written:
            self._writers[tensor.untyped_storage().data_ptr()] = None if name in _ASSIGNMENTS else _models_line()
        for tensor in (*given, *made):
            self._versions.setdefault(tensor, tensor._version)
        for tensor in (*written, *made):
            self._versions[tensor] = tensor._version
            if is_data:
                self._from_inputs[tensor] = True
        return result


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor) and not leaf.is_sparse]


def _is_alias(result: object, given: list[torch.Tensor]) -> bool:
    """Of a tensor's attributes, `T` and `data` hold its values, and `shape` does not."""
    return isinstance(result, torch.Tensor) and result.data_ptr() == given[0].data_ptr()


def _models_line() -> str | None:
    """None stands for a check that only raises, or for code of PyTorch or torchvision, which expects tracing."""
    frames = ((Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(None))
    file, line = next(
        (file, line)
        for file, line in frames
        if not file.is_relative_to(modules.PIPELINE) and file.name not in ("_tensor.py", "overrides.py")
    )
    text = linecache.getline(str(file), line) + linecache.getline(str(file), line + 1)
    is_a_check = re.match(r"\s*(assert\b|if\b.*:\s*raise\b)", text)
    return None if is_a_check or {"torch", "torchvision"} & set(file.parts) else f"{file.name}:{line}"
