"""Rewrites that let TensorRT fuse attention into one kernel."""

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit

# exp() of this is zero in any precision, and adding a score to it does not overflow fp16.
MASKED = -10_000.0
_LEADS_TO_MASK = frozenset(
    ("Add", "Cast", "Expand", "Flatten", "Identity", "Mul", "Reshape", "Slice", "Unsqueeze", "Where")
)


def _only_reader(value: ir.Value, op_type: str) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type == op_type and not value.is_graph_output() else None


def move_nan_guards(model: ir.Model) -> None:
    """Turn MatMul(Where(IsNaN(p), 0, p), v) into the same guard on MatMul(p, v), where p is a Softmax.

    PyTorch's exporter zeroes the weights of a fully masked row. A Softmax row is all NaN or has none, so zeroing
    the row of the product gives the same result, and leaves nothing between the Softmax and the MatMul.
    """
    for test in [node for node in model.graph if node.op_type == "IsNaN"]:
        weights, guard = test.inputs[0], _only_reader(test.outputs[0], "Where")
        softmax = weights.producer() if weights is not None else None
        product = _only_reader(guard.outputs[0], "MatMul") if guard else None
        if guard is None or product is None or softmax is None or softmax.op_type != "Softmax":
            continue
        zero, result = edit.constant(guard.inputs[1]), product.outputs[0]
        in_order = (
            guard.inputs[2] is weights
            and product.inputs[0] is guard.outputs[0]
            and product.inputs[1] is not guard.outputs[0]
        )
        last_axis = softmax.attributes.get_int("axis", -1) == -1
        if zero is None or zero.size != 1 or zero.any() or not in_order or not last_axis or result.is_graph_output():
            continue
        for use in list(result.uses()):
            use.node.replace_input_with(use.idx, guard.outputs[0])
        product.replace_input_with(0, weights)
        test.replace_input_with(0, result)
        guard.replace_input_with(2, result)
        test.outputs[0].shape = guard.outputs[0].shape = result.shape
        model.graph.remove([test, guard])
        model.graph.insert_after(product, [test, guard])


def soften_masks(model: ir.Model) -> None:
    """Bring mask constants such as float32's lowest value into fp16's range, where only a Softmax sees them."""
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or not _only_masks(value):
            continue
        array = tensor.numpy()
        huge = np.isfinite(array) & (array <= -65504)
        if huge.any() and not array[~huge].any():
            value.const_value = ir.tensor(np.where(huge, MASKED, array).astype(np.float32), name=value.name)


def _only_masks(constant: ir.Value) -> bool:
    reached = [constant]
    for value in reached:
        if value.is_graph_output():
            return False
        for node in value.consumers():
            if node.op_type in _LEADS_TO_MASK:
                reached += [output for output in node.outputs if output not in reached]
            elif node.op_type not in ("Softmax", "Shape"):
                return False
    return True
