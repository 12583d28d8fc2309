"""Nodes that TensorRT takes and computes wrongly. `simplify` rewrites them, and the parser refuses any that are left.

RTX 1.4 and 1.7 show each of these, and TensorRT's own parser reads these nodes in the same way.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from pipeline.graph import edit

POOLS = ("AveragePool", "LpPool", "MaxPool")


def window_in_padding(node: ir.Node) -> bool:
    """Whether, for some input size, rounding up starts a last window past the input's end."""
    kernel = node.attributes.get_ints("kernel_shape", ())
    strides, dilations = (node.attributes.get_ints(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    ends = node.attributes.get_ints("pads", [0] * 2 * len(kernel))[len(kernel) :]
    axes = zip(kernel, strides, dilations, ends, strict=False)
    return bool(node.attributes.get_int("ceil_mode", 0)) and any(e + s > (k - 1) * d + 1 for k, s, d, e in axes)


# The operators, which of their nodes are affected, and the fault with the way out.
_FAULTS: list[tuple[tuple[str, ...], Callable[[ir.Node], bool], str]] = [
    (
        ("Attention",),
        lambda node: edit.input_at(node, 6) is not None,
        "ignore `nonpad_kv_seqlen`. Give a mask instead",
    ),
    (POOLS, window_in_padding, "keep a last window that lies in the padding. Unset `ceil_mode`"),
    (
        ("GRU", "LSTM", "RNN"),
        lambda node: bool(node.attributes.get_int("layout", 0)),
        "ignore `layout=1`. Put the sequence axis first",
    ),
    (
        ("SpaceToDepth",),
        lambda node: node.attributes.get_string("mode") == "CRD",
        "ignore the mode CRD. Write it with Reshape and Transpose",
    ),
]


def find(model: ir.Model) -> list[str]:
    """Describe each kind of node that would give wrong results."""
    found, nodes = [], list(model.graph.all_nodes())
    for operators, applies, text in _FAULTS:
        if hit := [node for node in nodes if not node.domain and node.op_type in operators and applies(node)]:
            found.append(f"{edit.labels(hit)}: TensorRT would {text}.")
    return found
