"""Nodes that TensorRT takes and has computed wrongly, in ONNX's own tests. docs/operators.md has the results."""

from collections.abc import Callable

import onnx_ir as ir

from pipeline.graph import edit


def _has_input(node: ir.Node, index: int) -> bool:
    return len(node.inputs) > index and node.inputs[index] is not None


def window_in_padding(node: ir.Node) -> bool:
    """Whether, for some input size, rounding up starts a last window past the input's end."""
    kernel = node.attributes.get_ints("kernel_shape", ())
    strides, dilations = (node.attributes.get_ints(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    ends = node.attributes.get_ints("pads", [0] * 2 * len(kernel))[len(kernel) :]
    axes = zip(kernel, strides, dilations, ends, strict=False)
    return bool(node.attributes.get_int("ceil_mode", 0)) and any(e + s > (k - 1) * d + 1 for k, s, d, e in axes)


def _batch_first(node: ir.Node) -> bool:
    return bool(node.attributes.get_int("layout", 0))


_RANDOM = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
# The operators, which of their nodes are affected, and what was seen with the way out.
_DOUBTS: list[tuple[tuple[str, ...], Callable[[ir.Node], bool], str]] = [
    (("Attention",), lambda node: _has_input(node, 6), "ignores `nonpad_kv_seqlen`. Give a mask instead"),
    (("AveragePool", "MaxPool"), window_in_padding, "keeps a last window that lies in the padding. Unset `ceil_mode`"),
    (("GRU", "LSTM", "RNN"), _batch_first, "goes wrong with `layout=1`. Put the sequence axis first"),
    (
        ("SpaceToDepth",),
        lambda node: node.attributes.get_string("mode") == "CRD",
        "ignores the mode CRD. Write it with Reshape and Transpose",
    ),
    (("STFT",), lambda node: True, "has an error of about 2e-4 here, which swamps quiet bins. Compute it on the host"),
    (_RANDOM, lambda node: True, "draws other numbers than the source does. Pass them as an input"),
]


def find(model: ir.Model) -> list[str]:
    """Return one warning for each kind of fault. Other releases are untested, so it is given for every backend."""
    found, nodes = [], list(model.graph.all_nodes())
    for operators, applies, text in _DOUBTS:
        if hit := [node for node in nodes if not node.domain and node.op_type in operators and applies(node)]:
            more = f" and {len(hit) - 1} more" * (len(hit) > 1)
            found.append(f"{edit.label(hit[0])}{more} may be wrong: TensorRT-RTX 1.4 {text}.")
    return found
