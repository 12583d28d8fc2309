"""The base of every rewrite, so that all are run, tested and reported in one way."""

from __future__ import annotations

import abc
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline import registry
from pipeline.graph import edit
from pipeline.graph.ops import Ops


@dataclass
class RewriteResult(ir.passes.PassResult):
    changed: list[str]  # the nodes or tensors that were rewritten


class Rewrite(ir.passes.InPlacePass):
    """An `onnx_ir` pass that names what it changed, as in `NarrowFloat64().apply(model).changed`."""

    warning: str | None = None  # what users must know whenever it changes a graph
    replaces_weights = False  # so that an engine could not be refitted from the graph as it was

    @abc.abstractmethod
    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        """Change the model in place, and yield the name of each node or tensor that is changed."""

    def call(self, model: ir.Model) -> RewriteResult:
        changed = list(map(str, self.rewrite(model)))
        return RewriteResult(model, bool(changed), changed)

    def apply(self, model: ir.Model) -> RewriteResult:
        """The same as calling the pass, with the type of the result known."""
        result = self(model)
        assert isinstance(result, RewriteResult)
        return result


def rewrite_named(name: str) -> Rewrite:
    """Return one of the rewrites that `registry` lists."""
    module, _, member = registry.REWRITES[name].partition(":")
    return cast(Rewrite, getattr(importlib.import_module(f"pipeline.{module}"), member)())


# It returns the values that stand for the node's outputs, or None to leave the node as it is.
Rule = Callable[[ir.Node, Ops], ir.Value | Sequence[ir.Value | None] | None]


def inputs(node: ir.Node, count: int) -> list[Any]:
    """Return so many inputs, with None for those that are left out."""
    return [edit.input_at(node, index) for index in range(count)]


def attributes(node: ir.Node, *left_out: str) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items() if name not in left_out}


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def static_size(value: ir.Value, axis: int) -> int | None:
    return size if value.shape is not None and isinstance(size := value.shape[axis], int) else None


class Lowering(Rewrite):
    """Types must have been inferred. It goes on while it gets anywhere, as a replacement can reveal more shapes."""

    rules: ClassVar[Mapping[str, Rule]]  # by operator, with its domain and a dot in front unless that is ONNX's

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        while changed := list(self._once(model)):
            yield from changed
            passes.RemoveUnusedNodesPass()(model)
            passes.RemoveUnusedOpsetsPass()(model)
            passes.NameFixPass()(model)
            edit.infer_types(model)

    def _once(self, model: ir.Model) -> Iterator[str | None]:
        weights = [v.const_value for v in model.graph.initializers.values() if v.const_value is not None]
        largest = max((t for t in weights if t.dtype.is_floating_point()), key=lambda t: t.size, default=None)
        for node in list(model.graph.all_nodes()):
            if rule := self.rules.get(f"{node.domain}.{node.op_type}".lstrip(".")):
                op = Ops(node, model.opset_imports.get("", 1), ir.DataType.FLOAT if largest is None else largest.dtype)
                if (found := rule(node, op)) is not None and _replace(node, op, found):
                    yield node.name


def _replace(node: ir.Node, op: Ops, found: ir.Value | Sequence[ir.Value | None]) -> bool:
    results = dict(zip(node.outputs, [found] if isinstance(found, ir.Value) else found, strict=False))
    used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    if not used or any(results.get(value) is None for value in used):
        return False
    own = {value for made in op.tape.nodes for value in made.outputs}
    new = [value if (value := results[old]) in own else op.Identity(value) for old in used]
    op.replace(node, new, used)
    return True
