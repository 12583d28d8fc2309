"""Sequences whose length is known from the graph alone. Their readers then take the tensors themselves."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, inputs, static_size


def _items(sequence: ir.Value, op: Ops) -> list[Any] | None:
    edits, node = [], sequence.producer()
    while node is not None and node.op_type in ("SequenceInsert", "SequenceErase", "Identity"):
        edits.append(node)
        node = inputs(node, 1)[0].producer()
    if node is None or node.op_type not in ("SequenceEmpty", "SequenceConstruct", "SplitToSequence"):
        return None
    items = _pieces(node, op) if node.op_type == "SplitToSequence" else list(node.inputs)
    for step in reversed(edits):
        given = edit.input_at(step, 2 if step.op_type == "SequenceInsert" else 1)
        if items is None or (given is not None and edit.constant(given) is None):
            return None
        if step.op_type == "SequenceInsert":
            items.insert(len(items) if given is None else edit.constant(given).item(), step.inputs[1])
        elif step.op_type == "SequenceErase":
            del items[-1 if given is None else edit.constant(given).item()]
    return items


def _pieces(node: ir.Node, op: Ops) -> list[Any] | None:
    (x, split), axis = inputs(node, 2), node.attributes.get_int("axis", 0)
    sizes, length = edit.constant(split), static_size(x, axis)
    if sizes is not None and sizes.ndim:
        return [op.slice(x, axis, int(end - size), int(end)) for size, end in zip(sizes, sizes.cumsum(), strict=True)]
    if length is None or (split is not None and sizes is None):
        return None
    if split is None and not node.attributes.get_int("keepdims", 1):
        return [op.Gather(x, index, axis=axis) for index in range(length)]
    step = 1 if split is None else int(sizes)
    return [op.slice(x, axis, start, start + step) for start in range(0, length, step)]


def _piece_at(split: ir.Node | None, index: Any, op: Ops) -> ir.Value | None:
    """One of several equal pieces can be taken without knowing how many there are."""
    if split is None or split.op_type != "SplitToSequence" or index is None or index < 0:
        return None
    (x, given), axis, index = inputs(split, 2), split.attributes.get_int("axis", 0), index.item()
    if given is None and not split.attributes.get_int("keepdims", 1):
        return op.Gather(x, index, axis=axis)
    size = 1 if given is None else edit.constant(given)
    return None if size is None or np.ndim(size) else op.slice(x, axis, index * int(size), (index + 1) * int(size))


def _read(node: ir.Node, op: Ops) -> ir.Value | None:
    sequence, position = inputs(node, 2)
    if not (items := _items(sequence, op)):
        return _piece_at(sequence.producer(), edit.constant(position), op)
    if node.op_type == "SequenceLength":
        return op.Identity(len(items))
    if node.op_type == "SequenceAt":
        return None if (index := edit.constant(position)) is None else op.Identity(items[index.item()])
    axis = node.attributes.get_int("axis", 0)
    return op.Concat(
        *(op.unsqueeze(x, axis) if node.attributes.get_int("new_axis", 0) else x for x in items), axis=axis
    )


class UnrollSequences(Lowering):
    rules: ClassVar[dict[str, Rule]] = dict.fromkeys(("ConcatFromSequence", "SequenceAt", "SequenceLength"), _read)
