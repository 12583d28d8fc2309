"""Forms of its operators that TensorRT refuses or computes wrongly, written in a way that it gets right."""

from __future__ import annotations

from collections.abc import Iterator
from string import ascii_lowercase
from typing import ClassVar

import onnx_ir as ir

from pipeline.graph.known_issues import POOLS, window_in_padding
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rewrite, Rule, attributes, inputs
from pipeline.graph.rewrites.preparing import MOVES_DATA

_ENOUGH_UNITS = 8
_PADS_AS_INPUT_FROM = 11  # the opset. A graph stays below it only where ONNX cannot convert it


def _pool(node: ir.Node, op: Ops) -> ir.Value | None:
    """ONNX drops a last window that would start in the padding, and TensorRT keeps it.

    Rounding down, with one less than a kernel of padding at the end, gives ONNX's windows at every input size.
    """
    if not window_in_padding(node) or set(node.attributes.get_ints("dilations", ())) - {1}:
        return None
    kernel, (x,) = node.attributes.get_ints("kernel_shape", ()), inputs(node, 1)
    pads, count = list(node.attributes.get_ints("pads", [0] * 2 * len(kernel))), len(kernel)
    begins, ends, strides = pads[:count], pads[count:], node.attributes.get_ints("strides", [1] * count)
    needed = [min(end + stride - 1, size - 1) for end, stride, size in zip(ends, strides, kernel, strict=True)]
    if node.attributes.get_int("count_include_pad", 0):  # the stated padding counts, and what is added here does not
        x = op.Pad(x, [0, 0, *begins, 0, 0, *ends])
        begins, needed = [0] * count, [total - end for total, end in zip(needed, ends, strict=True)]
    return op.write(node.op_type, x, pads=begins + needed, **attributes(node, "pads", "ceil_mode", "count_include_pad"))


class PoolWithoutCeilMode(Lowering):
    rules: ClassVar[dict[str, Rule]] = dict.fromkeys(POOLS, _pool)


def _recurrent(node: ir.Node, op: Ops) -> list[ir.Value] | None:
    if not node.attributes.get_int("layout", 0):
        return None
    with_batch = (0, 5, 6)  # the sequence, and the initial states
    given = [
        op.Transpose(x, perm=[1, 0, 2]) if n in with_batch and x is not None else x for n, x in enumerate(node.inputs)
    ]
    y, *states = op.several(node.op_type, len(node.outputs), *given, **(attributes(node, "layout")))
    return [op.Transpose(y, perm=[2, 0, 1, 3]), *(op.Transpose(state, perm=[1, 0, 2]) for state in states)]


class SequenceAxisFirst(Lowering):
    rules: ClassVar[dict[str, Rule]] = dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent)


def _small_gru(node: ir.Node, op: Ops) -> list[ir.Value] | None:
    """The added units have zeros for weights, so they change no other unit."""
    own = attributes(node)
    units = own.get("hidden_size", _ENOUGH_UNITS)
    if units >= _ENOUGH_UNITS or own.get("linear_before_reset") or op.opset < _PADS_AS_INPUT_FROM:
        return None

    def wider(x: ir.Value) -> ir.Value:
        return op.Pad(x, [0, 0, 0, 0, 0, _ENOUGH_UNITS - units])

    def by_gate(x: ir.Value, gates: int) -> ir.Value:
        padded = op.Pad(op.Reshape(x, [0, gates, units, -1]), [0, 0, 0, 0, 0, 0, _ENOUGH_UNITS - units, 0])
        return op.Reshape(padded, [0, gates * _ENOUGH_UNITS, -1])

    x, w, r, bias, lengths, first = inputs(node, 6)
    bias = None if bias is None else op.squeeze(by_gate(bias, 6), 2)
    given = [x, by_gate(w, 3), wider(by_gate(r, 3)), bias, lengths, None if first is None else wider(first)]
    results = op.several("GRU", 2, *given, hidden_size=_ENOUGH_UNITS, **attributes(node, "hidden_size"))
    return [op.slice(result, axis, 0, units) for result, axis in zip(results, (3, 2), strict=True)]


class WidenSmallGrus(Lowering):
    """At batch 1, RTX 1.4 can take more than 40 s to compile a GRU of a few units."""

    rules: ClassVar[dict[str, Rule]] = {"GRU": _small_gru}
    replaces_weights = True


class SeparateRecurrentInputs(Rewrite):
    """At an exact shape, RTX cannot build a recurrent layer whose input is cast and transposed. Max parts them."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node in [node for node in model.graph.all_nodes() if node.op_type in ("GRU", "LSTM", "RNN")]:
            before = (x := inputs(node, 1)[0]).producer()
            while before is not None and before.op_type in MOVES_DATA:
                before = inputs(before, 1)[0].producer()
            if before is not None and before.op_type == "Cast":
                node.replace_input_with(0, (op := Ops()).Max(x, x))
                op.insert_before(node)
                yield node.name


def _nearest(node: ir.Node, op: Ops) -> ir.Value | None:
    """Rounding a pixel's centre down is the same as rounding its `half_pixel` coordinate half up."""
    own = attributes(node)
    if (own.get("coordinate_transformation_mode"), own.get("nearest_mode")) != ("tf_half_pixel_for_nn", "floor"):
        return None
    own |= {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}
    return op.Resize(*node.inputs, **own) if own.get("mode", "nearest") == "nearest" else None


class NearestAsHalfPixel(Lowering):
    rules: ClassVar[dict[str, Rule]] = {"Resize": _nearest}


def _einsum(node: ir.Node, op: Ops) -> ir.Value | None:
    """The letters keep their order, which is that of the result's axes where the equation leaves those out."""
    equation = node.attributes.get_string("equation", "")
    letters = "".join(sorted(set(filter(str.isalpha, equation))))
    if equation == equation.lower() or len(letters) > len(ascii_lowercase):
        return None
    return op.Einsum(*node.inputs, equation=equation.translate(str.maketrans(letters, ascii_lowercase[: len(letters)])))


class EinsumInLowerCase(Lowering):
    rules: ClassVar[dict[str, Rule]] = {"Einsum": _einsum}
