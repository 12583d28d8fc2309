"""Rewrites that let TensorRT fuse attention into one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite

# exp() of this is zero in any precision, and adding a score to it does not overflow fp16.
MASKED = -10_000.0
_LEADS_TO_MASK = frozenset(
    ("Add", "Cast", "Expand", "Flatten", "Identity", "Mul", "Reshape", "Slice", "Unsqueeze", "Where")
)


class MoveNanGuards(Rewrite):
    """Turn MatMul(Where(IsNaN(p), 0, p), v) into the same guard on MatMul(p, v), where p is a Softmax.

    PyTorch's exporter zeroes the weights of a fully masked row. A Softmax row is all NaN or has none, so zeroing
    the row of the result is the same, and leaves nothing between the Softmax and the MatMul.
    Where no mask can be infinite, only overflow gives NaN, which should show; then the guard is removed.
    """

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for test in [node for node in model.graph if node.op_type == "IsNaN"]:
            weights, guard = test.inputs[0], edit.only_reader(test.outputs[0], "Where")
            softmax = weights.producer() if weights is not None else None
            matmul = edit.only_reader(guard.outputs[0], "MatMul") if guard else None
            if guard is None or matmul is None or softmax is None or softmax.op_type != "Softmax":
                continue
            zero, result = edit.constant(guard.inputs[1]), matmul.outputs[0]
            in_order = (
                guard.inputs[2] is weights
                and matmul.inputs[0] is guard.outputs[0]
                and matmul.inputs[1] is not guard.outputs[0]
            )
            last_axis = softmax.attributes.get_int("axis", -1) == -1
            if zero is None or zero.size != 1 or zero.any() or not in_order or not last_axis:
                continue
            if not _may_be_infinite(softmax.inputs[0]):
                matmul.replace_input_with(0, weights)
                model.graph.remove([test, guard], safe=True)
                yield guard.name
            elif not result.is_graph_output():
                result.replace_all_uses_with(guard.outputs[0])
                matmul.replace_input_with(0, weights)
                test.replace_input_with(0, result)
                guard.replace_input_with(2, result)
                test.outputs[0].shape = guard.outputs[0].shape = result.shape
                model.graph.remove([test, guard])
                model.graph.insert_after(matmul, [test, guard])
                yield guard.name


def _may_be_infinite(value: ir.Value | None) -> bool:
    """Whether scores could hold an infinity other than by overflow. Anything unknown may."""
    if value is None or (value.dtype is not None and not value.dtype.is_floating_point()):
        return False
    if (array := edit.constant(value)) is not None:
        return not np.isfinite(array).all()
    node = value.producer()
    if node is None or node.op_type not in (*_LEADS_TO_MASK, "Sub", "MatMul"):
        return True
    return node.op_type != "MatMul" and any(map(_may_be_infinite, node.inputs))


class MergeScales(Rewrite):
    """Turn MatMul(q * a, k * b) into MatMul(q, k) * (a * b). The fused kernel applies that scale at no cost."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for matmul in [node for node in model.graph if node.op_type == "MatMul"]:
            scalings = [value.producer() if value is not None else None for value in matmul.inputs]
            factors = [edit.constant(node.inputs[1]) if node and node.op_type == "Mul" else None for node in scalings]
            result = matmul.outputs[0]
            if result.is_graph_output() or not all(
                f is not None and f.shape in ((), (1,)) and f.dtype == np.float32 for f in factors
            ):
                continue
            op, scale = Ops(), math.prod(np.asarray(factor).item() for factor in factors)
            op.pass_on(result, op.Mul(result, np.float32(scale)), str(matmul.name))
            for index, scaling in enumerate(scalings):
                assert scaling is not None
                matmul.replace_input_with(index, scaling.inputs[0])
            yield matmul.name


class MergeKeyTransposes(Rewrite):
    """In PyTorch's export of attention, turn the keys' Reshape, Transpose and Reshape back into one Transpose."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for swap in list(model.graph):
            origin = swap.metadata_props.get("pkg.torch.onnx.fx_node", "")
            if "target=torch.ops.aten.scaled_dot_product_attention" not in origin or swap.op_type != "Transpose":
                continue
            back = edit.only_reader(swap.outputs[0], "Reshape")
            merge = swap.inputs[0].producer() if swap.inputs[0] is not None else None
            keys = merge.inputs[0] if merge and merge.op_type == "Reshape" else None
            if back and keys is not None and tuple(swap.attributes.get_ints("perm", ())) == (0, 2, 1):
                op = Ops()
                if (shape := back.outputs[0].shape) is not None and shape.is_static():
                    # The exporter may have merged an earlier Reshape into this one, as for grouped-query attention.
                    sizes = [*shape.numpy()[:2], *shape.numpy()[:1:-1]]
                    keys = keys if keys.shape == sizes else op.Reshape(keys, sizes)
                elif keys.shape is not None and len(keys.shape) != 4:
                    continue
                transposed = op.Transpose(keys, perm=[0, 1, 3, 2])  # the exporter takes 4-D keys only
                op.insert_before(back, swap.name)
                back.outputs[0].replace_all_uses_with(transposed)
                yield swap.name


class ClampMaskConstants(Rewrite):
    """Bring mask constants such as float32's lowest value into fp16's range, where only a Softmax sees them."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for value in model.graph.initializers.values():
            tensor = value.const_value
            if tensor is None or tensor.dtype != ir.DataType.FLOAT or not _only_masks(value):
                continue
            array = tensor.numpy()
            huge = np.isfinite(array) & (array <= -65504)
            if huge.any() and not array[~huge].any():
                value.const_value = ir.tensor(np.where(huge, MASKED, array).astype(np.float32), name=value.name)
                yield value.name


def _only_masks(constant: ir.Value) -> bool:
    """Whether a constant reaches nothing but Softmax nodes."""
    left, reached = [constant], {constant}
    while left:
        if (value := left.pop()).is_graph_output():
            return False
        for node in value.consumers():
            if node.op_type in _LEADS_TO_MASK:
                left += [output for output in node.outputs if output not in reached]
                reached.update(node.outputs)
            elif node.op_type not in ("Softmax", "Shape"):
                return False
    return True
