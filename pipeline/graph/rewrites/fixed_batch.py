"""Make the batch size of a graph dynamic, where its file fixes it."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite


class FreeBatchSize(Rewrite):
    """Free the batch size that exporters write into Reshape, Resize and constants. The caller declares it dynamic."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        edit.infer_types(model)
        varying = {value for value in model.graph.inputs if not value.is_initializer()}
        for node in model.graph:
            if node.op_type in ("Shape", "Size") or varying.isdisjoint(node.inputs):
                continue
            varying.update(node.outputs)
            if node.op_type == "Concat" and self._expand_constants(node, varying):
                yield node.name
            index = {"Reshape": 1, "Resize": 3}.get(node.op_type)
            target = None if index is None else edit.constant(edit.input_at(node, index))
            if target is None or not target.size or target[0] < 1 or target[0] % self._size:
                continue
            if self._free_reshape(node) if index == 1 else self._free_resize(node):
                yield node.name

    def _free_reshape(self, node: ir.Node) -> bool:
        """The first size may be a multiple of the batch size, as for windows or heads."""
        target, shape = edit.constant(node.inputs[1]).copy(), node.outputs[0].shape
        if -1 in target and shape is not None and shape.is_static():
            target[:] = shape.numpy()
        if -1 in target and target[0] != self._size:
            return False
        target[0] = 0 if -1 in target else -1
        node.attributes.pop("allowzero", None)
        edit.set_input(node, 1, target, "shape")
        return True

    def _expand_constants(self, node: ir.Node, varying: set[ir.Value]) -> bool:
        """Repeat what is joined to every sample, such as a class token."""
        op, axis = Ops(), node.attributes.get_int("axis")
        samples = next(value for value in node.inputs if value in varying)
        for index, value in enumerate(node.inputs):
            shape = None if value is None or value in varying else value.shape
            if shape is not None and len(shape) > 1 and shape[0] == self._size and axis not in (0, -len(shape)):
                target = op.Concat(op.Gather(op.Shape(samples), [0]), [1] * (len(shape) - 1), axis=0)
                node.replace_input_with(index, op.Expand(op.Gather(value, [0]), target))
        op.insert_before(node)
        return bool(op.tape.nodes)

    def _free_resize(self, node: ir.Node) -> bool:
        if "axes" in node.attributes:
            return False
        op, others = Ops(), edit.constant(node.inputs[3])[1:]
        node.replace_input_with(3, op.Concat(op.Gather(op.Shape(node.inputs[0]), [0]), others, axis=0))
        op.insert_before(node)
        return True
