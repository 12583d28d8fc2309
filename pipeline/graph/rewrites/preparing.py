"""Rewrites that make a valid ONNX graph one that TensorRT takes."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite

MOVES_DATA = frozenset(
    [
        "Concat",
        "DepthToSpace",
        "Expand",
        "Flatten",
        "Gather",
        "Identity",
        "Reshape",
        "Slice",
        "SpaceToDepth",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Unsqueeze",
    ]
)


class NarrowFloat64(Rewrite):
    """Turn float64 into float32, as TensorRT would silently."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for value in edit.values(model):
            if value.const_value is not None and value.const_value.dtype == ir.DataType.DOUBLE:
                value.const_value = _narrow(value.const_value)
            if value.dtype == ir.DataType.DOUBLE:
                value.type = ir.TensorType(ir.DataType.FLOAT)
                yield value.name
        for node in model.graph.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if name in ("to", "dtype") and attribute.value == ir.DataType.DOUBLE:
                    node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == ir.DataType.DOUBLE:
                    node.attributes[name] = ir.AttrTensor(name, _narrow(attribute.value))


def _narrow(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    with np.errstate(over="ignore"):  # the check against the reference catches that
        return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _misread(node: ir.Node) -> str | None:
    if node.op_type == "Trilu" and "upper" not in node.attributes:
        return "takes a Trilu with no `upper` for the lower triangle"
    if node.op_type == "GridSample" and node.attributes.get_string("mode") == "linear":
        return "can take the mode `linear` for `nearest`"
    if node.op_type == "Slice" and _default_axes(node) is not None:
        return "refuses a Slice with no `axes` that leaves the last axes whole"
    return None


def _default_axes(node: ir.Node) -> np.ndarray | None:
    """Return the axes that a Slice leaves unsaid, unless they are all of them."""
    data, starts, ends, axes = (edit.input_at(node, index) for index in range(4))
    if data is None or axes is not None:
        return None
    for bound in filter(None, (starts, ends)):
        if bound.dtype and bound.shape and isinstance(count := bound.shape[0], int):
            is_all = data.shape is not None and len(data.shape) == count
            return None if is_all else np.arange(count, dtype=bound.dtype.numpy())
    return None


def misread(model: ir.Model) -> list[str]:
    """Describe each node that `RespellDefaults` would change."""
    found = ((node, _misread(node)) for node in model.graph.all_nodes())
    return [f"{edit.label(node)}: TensorRT {how}. `convert` and the pipeline fix this." for node, how in found if how]


class RespellDefaults(Rewrite):
    """Write some defaults in the way that TensorRT's parser reads correctly."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node in filter(_misread, model.graph.all_nodes()):
            if node.op_type == "Trilu":
                node.attributes["upper"] = ir.AttrInt64("upper", 1)
            elif node.op_type == "Slice":
                edit.set_input(node, 3, _default_axes(node), "axes")
            else:
                del node.attributes["mode"]
            yield node.name


class CastUint8First(Rewrite):
    """Move the Cast of a uint8 input before the nodes that only rearrange it: TensorRT can do nothing else to uint8."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for source in model.graph.inputs:
            moved = _rearranged(source) if source.dtype == ir.DataType.UINT8 else None
            if moved is None:
                continue
            readers = [use.node for use in source.uses()]
            if all(node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT for node in readers):
                continue
            op = Ops()
            (as_float := op.cast(source, ir.DataType.FLOAT)).dtype = ir.DataType.FLOAT
            op.pass_on(source, as_float, str(source.name))
            for value in moved:
                value.type = ir.TensorType(ir.DataType.FLOAT)
            yield source.name


def _rearranged(source: ir.Value) -> list[ir.Value] | None:
    """Return the rearranged forms of a value, or None if anything but a Cast reads one of them."""
    found = [source]
    joins = []
    for value in found:
        if value.is_graph_output():
            return None
        for use in value.uses():
            is_nearest = use.node.op_type == "Resize" and use.node.attributes.get_string("mode") in (None, "nearest")
            if use.node.op_type in MOVES_DATA or is_nearest:
                found += [output for output in use.node.outputs if output not in found]
                joins += list(use.node.inputs) if use.node.op_type == "Concat" else []
            elif use.node.op_type not in ("Cast", "Shape", "Size"):
                return None
    return found[1:] if all(value in found for value in joins) else None
