"""The base of every graph rewrite, so that all are run, tested and reported in one way."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir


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
