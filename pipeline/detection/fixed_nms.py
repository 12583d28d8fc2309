"""Give a fixed size to a detector's tail that filters boxes, runs NonMaxSuppression and pads the result with zeros.

Ultralytics' `nms=True` exports one. Each tensor whose length depends on the data keeps all its rows instead, and a mask
says which of them are real. A graph is changed only if every node in between works row by row.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.detection import nms_graph
from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite, inputs, rank, static_size

_CANDIDATES, _MOST_DETECTIONS = 2000, 1000
_ELEMENTWISE = ("Add", "Cast", "Clip", "Div", "Expand", "Identity", "Max", "Min", "Mul", "Sigmoid", "Sub")
_TAKE_SIZES = ("Expand", "Pad", "Reshape")  # as their second input


class _Kind(enum.Enum):
    INDICES = enum.auto()  # NonZero's result, with one column for each row
    FILTERED = enum.auto()  # rows that passed a threshold
    FOR_NMS = enum.auto()  # those, with NMS's leading axes
    PICKED = enum.auto()  # rows that NMS kept. The real ones come first
    SIZE = enum.auto()  # worked out from a number of rows


_Traced = dict[ir.Value, tuple[_Kind, ir.Node]]  # with the NonZero or the NMS that chose the rows


class FixNmsSize(Rewrite):
    warning = f"NMS was rewritten to a fixed size, and takes the best {_CANDIDATES} boxes above its threshold."
    replaces_weights = True  # it adds constants, which the graph that a refit reads would lack

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        graph = model.graph
        if not any(node.op_type == "NonMaxSuppression" for node in graph):
            return
        edit.infer_types(model)
        if (traced := _trace(graph)) is None:
            return
        counts = {node: _count(node, traced) for node in graph if node.op_type == "NonMaxSuppression"}
        if not all(counts.values()):
            return
        chooser = {node: traced[v][1] for node in graph for v in node.inputs[:1] if v is not None and v in traced}
        masks: dict[ir.Node, ir.Value] = {}
        for node in list(graph):
            op = Ops(None, model.opset_imports[""], ir.DataType.FLOAT)
            if node.op_type == "NonZero":
                masks[node] = op.Cast(node.inputs[0], to=int(ir.DataType.BOOL))
                result = op.unsqueeze(op.positions(masks[node], 0), 0)
            elif count := counts.get(node):
                result, masks[node] = _nms(node, op, masks[chooser[node]] if node in chooser else None, count)
            elif node.op_type == "Pad" and node in chooser:
                result = op.Pad(_zeroed(op, inputs(node, 1)[0], masks[chooser[node]]), node.inputs[1])
            else:
                continue
            yield node.name
            op.replace(node, [result])
        passes.RemoveUnusedNodesPass()(model)
        edit.infer_types(model)  # a weakly typed build keeps in fp32 only what is known to be so


def _trace(graph: ir.Graph) -> _Traced | None:
    """Return None if a node would see the rows that are not real, or an output would have them."""
    traced: _Traced = {}
    for node in graph:
        read = [traced[value] for value in node.inputs if value is not None and value in traced]
        if not read and node.op_type not in ("NonZero", "NonMaxSuppression"):
            bodies = (own.as_graph() for own in node.attributes.values() if own.type == ir.AttributeType.GRAPH)
            if any(value in traced for body in bodies for inner in body.all_nodes() for value in inner.inputs):
                return None
            continue
        if node.op_type == "Pad" and _ends_the_rows(node, traced):
            continue
        if (found := _follow(node, traced)) is None:
            return None
        traced |= dict.fromkeys(node.outputs, found)
    return None if any(value in traced for value in graph.outputs) else traced


def _ends_the_rows(node: ir.Node, traced: _Traced) -> bool:
    """Zeros are added, as many as the number of rows leaves."""
    data, pads, fill, axes = inputs(node, 4)
    kinds = [traced.get(value, (None,))[0] for value in (data, pads)]
    is_zero = fill is None or ((given := edit.constant(fill)) is not None and not given.any())
    is_plain = node.attributes.get_string("mode", "constant") == "constant" and axes is None
    return kinds == [_Kind.PICKED, _Kind.SIZE] and is_zero and is_plain


def _follow(node: ir.Node, traced: _Traced) -> tuple[_Kind, ir.Node] | None:
    first, second, *_ = given = inputs(node, max(5, len(node.inputs)))
    operator, own = node.op_type, traced.get(first)
    read = {traced[v] for place, v in enumerate(given) if v in traced and not (place == 1 and operator in _TAKE_SIZES)}
    if operator == "NonZero":
        return (_Kind.INDICES, node) if not read and rank(first) == 1 else None
    if operator == "NonMaxSuppression":
        are_alike = not read or (len(read) == 1 and own and own[0] == _Kind.FOR_NMS and second in traced)
        is_single = static_size(second, 0) == static_size(second, 1) == 1
        is_fixed = all(value is None or edit.constant(value) is not None for value in given[2:])
        return (_Kind.PICKED, node) if are_alike and is_single and is_fixed and given[2] is not None else None
    if operator in ("Gather", "GatherND") and second in traced and traced[second][0] in (_Kind.FILTERED, _Kind.PICKED):
        is_by_row = not (node.attributes.get_int("axis", 0) or node.attributes.get_int("batch_dims", 0))
        picks_from = traced.get(inputs(traced[second][1], 1)[0])
        is_numbered_alike = own is None if picks_from is None else own == (_Kind.FILTERED, picks_from[1])
        return traced[second] if is_by_row and is_numbered_alike else None
    if len(read) != 1:
        return None
    kind, chooser = found = read.pop()
    if kind == _Kind.SIZE or operator == "Shape":
        return _Kind.SIZE, chooser
    if kind == _Kind.INDICES:
        return (_Kind.FILTERED, chooser) if operator in ("Transpose", "Squeeze") else None
    if operator == "Unsqueeze" and 0 in _listed(node, "axes", 1):
        return (_Kind.FOR_NMS, chooser) if kind != _Kind.PICKED else None
    return found if kind != _Kind.FOR_NMS and _is_row_by_row(node, kind) else None


def _listed(node: ir.Node, name: str, place: int) -> list[int]:
    """Return numbers that are an attribute or a constant input. Unknown ones count as [0], the axis of the rows."""
    value = node.attributes[name].value if name in node.attributes else edit.constant(edit.input_at(node, place))
    return [0] if value is None else np.ravel(value).tolist()


def _is_row_by_row(node: ir.Node, kind: _Kind) -> bool:
    if node.op_type == "Reshape":
        return _listed(node, "shape", 1)[0] == -1
    if node.op_type not in ("Concat", "Gather", "Slice", "Squeeze", "Unsqueeze"):
        return node.op_type in _ELEMENTWISE
    if node.op_type in ("Concat", "Gather"):
        axes = [node.attributes.get_int("axis", 0)]
    else:
        axes = _listed(node, "axes", 3 if node.op_type == "Slice" else 1)
    ranks = filter(None, (rank(value) for value in node.inputs[: None if node.op_type == "Concat" else 1] if value))
    axes_of_rows = {0, -next(ranks, 1) - (node.op_type == "Unsqueeze")}
    return axes_of_rows.isdisjoint(axes) or (kind == _Kind.PICKED and _first_rows(node) is not None)


def _first_rows(node: ir.Node) -> int | None:
    """Return n if the node is `[:n]`."""
    if node.op_type != "Slice":
        return None
    starts, ends, axes, steps = (edit.constant(value) for value in inputs(node, 5)[1:])
    is_plain = all(a is not None and a.tolist() == [0] for a in (starts, axes)) and (steps is None or all(steps == 1))
    return int(ends[0]) if is_plain and ends is not None and ends[0] > 0 else None


def _count(node: ir.Node, traced: _Traced) -> int | None:
    """Return how many of an NMS's rows are used, or None if they are too many, or not all are cut alike."""
    most = int(edit.constant(node.inputs[2]).item())
    own = [value.producer() for value, found in traced.items() if found == (_Kind.PICKED, node)]
    cuts = [cut for cut in own if cut and _first_rows(cut)]
    while len(after := node.successors()) == 1 and (node := after[0]) in own:
        if node in cuts:
            most = min(most, _first_rows(node) or most)
            cuts.remove(node)
    return most if 0 < most <= _MOST_DETECTIONS and not cuts else None


def _nms(node: ir.Node, op: Ops, mask: ir.Value | None, count: int) -> tuple[ir.Value, ir.Value]:
    boxes, by_class, _, iou, least = inputs(node, 5)
    a, b, c, d = (op.Gather(op.cast(boxes, ir.DataType.FLOAT), column, axis=2) for column in range(4))
    corners = [op.Min(a, c), op.Min(b, d), op.Max(a, c), op.Max(b, d)]
    if node.attributes.get_int("center_point_box", 0):
        corners = nms_graph.corners_of(op, a, b, c, d)
    scores = op.Reshape(op.cast(by_class, ir.DataType.FLOAT), [1, -1])
    if least is not None:
        scores = op.Where(op.Greater(scores, edit.constant(least).item()), scores, nms_graph.DROPPED)
    if mask is not None:
        scores = op.Where(op.unsqueeze(mask, 0), scores, nms_graph.DROPPED)
    candidates = max(count, min(_CANDIDATES, static_size(boxes, 1) or _CANDIDATES))
    picks = nms_graph.greedy(
        op, corners, scores, None, 0.0 if iou is None else edit.constant(iou).item(), count, candidates
    )
    rows = op.Concat(np.zeros((count, 2), np.int64), op.Reshape(picks.rows, [count, 1]), axis=1)
    return rows, op.Reshape(picks.is_real, [count, 1])


def _zeroed(op: Ops, x: ir.Value, is_real: ir.Value) -> ir.Value:
    rows = op.Reshape(x, op.Concat(op.slice(op.Shape(is_real), 0, 0, 1), [-1], axis=0))
    return op.Reshape(op.Where(is_real, rows, op.Cast(0.0, to=int(x.dtype or ir.DataType.FLOAT))), op.Shape(x))
