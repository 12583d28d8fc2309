"""Lower a graph to opset 17, the newest that TensorRT 8.6 reads. ONNX's own converter cannot go down this far."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.graph import edit, functions
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite

_OPSET = 17
_MOST_NESTING = 3  # of functions whose bodies call functions
_ABOUT_NEWER_TYPES = ("saturate", "round_mode", "stash_type")


def is_expanded(node: ir.Node, opset: int = _OPSET) -> bool:
    """Whether a node is replaced by ONNX's definition of it: a newer operator, or CastLike, which 8.6 lacks."""
    return functions.has_body(node) and (node.op_type == "CastLike" or not onnx.defs.has(node.op_type, opset))


def has_no_effect(attribute: ir.Attr, schema: onnx.defs.OpSchema) -> bool:
    default = schema.attributes[attribute.name].default_value
    if attribute.name == "dilations":
        return set(attribute.value) <= {1}
    return attribute.name in _ABOUT_NEWER_TYPES or bool(
        default.name and ir.serde.deserialize_attribute(default).value == attribute.value
    )


class LowerToOpset17(Rewrite):
    """What has no older form stays as it is, for the caller to refuse. Types must have been inferred."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for _ in range(_MOST_NESTING):
            yield from (n.name for n in functions.expand(model, list(filter(is_expanded, model.graph.all_nodes()))))
        if model.opset_imports.get("", _OPSET) <= _OPSET:
            return
        for node in list(model.graph.all_nodes()):
            if node.domain or not onnx.defs.has(node.op_type, _OPSET):
                continue
            lower = _reduce if node.op_type.startswith("Reduce") else _LOWERINGS.get(node.op_type)
            if lower and lower(node):
                yield node.name
            old, latest = onnx.defs.get_schema(node.op_type, _OPSET), onnx.defs.get_schema(node.op_type)
            for name in (node.attributes.keys() - old.attributes.keys()) & latest.attributes.keys():
                if has_no_effect(node.attributes[name], latest):
                    del node.attributes[name]
        model.opset_imports[""] = _OPSET


def _reduce(node: ir.Node) -> bool:
    """The axes were an attribute, but for ReduceSum."""
    given = edit.input_at(node, 1)
    axes = np.array([]) if given is None or given.shape == [0] else edit.constant(given)
    if axes is None or (node.op_type == "ReduceSum" and axes.size):
        return False
    node.resize_inputs(1)
    if axes.size:
        node.attributes.pop("noop_with_empty_axes", None)
        node.attributes["axes"] = ir.AttrInt64s("axes", axes.ravel().tolist())
    elif node.attributes.get_int("noop_with_empty_axes", 0) and node.op_type in _SELECTING:
        node.op_type = "Identity"
        node.attributes.clear()
    return True


_SELECTING = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")  # one value reduces to itself


def _split(node: ir.Node) -> bool:
    """`num_outputs` lets the last part be smaller, so the sizes are spelled out."""
    source, count = node.inputs[0], len(node.outputs)
    if source is None or node.attributes.pop("num_outputs", None) is None:
        return False
    axis = node.attributes.get_int("axis", 0)
    if source.shape is not None and isinstance(size := source.shape[axis], int):
        part = -(-size // count)
        edit.set_input(node, 1, np.array([*[part] * (count - 1), size - part * (count - 1)], np.int64), "sizes")
        return True
    op = Ops()
    whole = op.Gather(op.Shape(source), [axis])
    most = op.Div(op.Add(whole, [count - 1]), [count])
    sizes = op.Concat(*[most] * (count - 1), op.Sub(whole, op.Mul(most, [count - 1])), axis=0)
    op.replace(node, op.several("Split", count, source, sizes, axis=axis))
    return True


def _rank(node: ir.Node) -> int | None:
    return len(source.shape) if (source := node.inputs[0]) is not None and source.shape is not None else None


def _pad(node: ir.Node) -> bool:
    """The pads were given for every axis."""
    axes, pads, rank = edit.constant(edit.input_at(node, 3)), edit.constant(node.inputs[1]), _rank(node)
    if axes is None or pads is None or rank is None:
        return False
    every = np.zeros((2, rank), np.int64)
    every[:, axes] = pads.reshape(2, -1)
    edit.set_input(node, 1, every.ravel(), "pads")
    node.resize_inputs(3)
    return True


def _resize(node: ir.Node) -> bool:
    """So were the scales or the sizes."""
    axes, source, rank = node.attributes.get_ints("axes"), node.inputs[0], _rank(node)
    if (
        not axes
        or source is None
        or rank is None
        or node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return False
    sizes, scales = edit.input_at(node, 3), edit.constant(edit.input_at(node, 2))
    if sizes is not None:
        positions, op = np.arange(rank), Ops()
        positions[list(axes)] = rank + np.arange(len(axes))
        node.replace_input_with(3, op.Gather(op.Concat(op.Shape(source), sizes, axis=0), positions))
        op.insert_before(node)
    elif scales is not None:
        every = np.ones(rank, np.float32)
        every[list(axes)] = scales
        edit.set_input(node, 2, every, "scales")
    else:
        return False
    del node.attributes["axes"]
    return True


def _grid_sample(node: ir.Node) -> bool:
    """Its modes had other names."""
    if (mode := node.attributes.get_string("mode")) not in ("linear", "cubic"):
        return False
    node.attributes["mode"] = ir.AttrString("mode", f"bi{mode}")
    return True


def _quantizer(node: ir.Node) -> bool:
    """The zero point alone gave the quantized type, and the scale the other one."""
    scale, wanted = edit.constant(node.inputs[1]), node.attributes.get_int("output_dtype", 0)
    if not wanted or scale is None or (node.op_type == "DequantizeLinear" and wanted != ir.tensor(scale).dtype):
        return False
    if node.op_type == "QuantizeLinear" and edit.input_at(node, 2) is None:
        edit.set_input(node, 2, np.zeros(scale.shape, ir.DataType(wanted).numpy()), "zero_point")
    del node.attributes["output_dtype"]
    return True


_LOWERINGS: dict[str, Callable[[ir.Node], bool]] = {
    "DequantizeLinear": _quantizer,
    "GridSample": _grid_sample,
    "Pad": _pad,
    "QuantizeLinear": _quantizer,
    "Resize": _resize,
    "Split": _split,
}
