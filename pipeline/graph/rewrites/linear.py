"""Linear operators that TensorRT lacks, as matmuls and convolutions with constant weights."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from pipeline.graph import cpu, edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Lowering, Rule, attributes, inputs, rank, static_size

_LONGEST = 8192  # its matrix has the square of this


def _along(op: Ops, x: ir.Value, axes: int, axis: int, matrix: Any) -> ir.Value:
    order = list(range(axes))
    order[axis], order[-1] = order[-1], order[axis]
    return op.Transpose(op.MatMul(op.Transpose(x, perm=order), matrix), perm=order)


def _dft(node: ir.Node, op: Ops) -> ir.Value | None:
    (x, length, given), inverse = inputs(node, 3), node.attributes.get_int("inverse", 0)
    axis = node.attributes.get_int("axis", 1 if op.opset < 20 else -2) if given is None else edit.constant(given)
    if axis is None or not (axes := rank(x)) or (length is not None and edit.constant(length) is None):
        return None
    size, parts = static_size(x, axis := int(axis) % axes), static_size(x, -1)
    if not size or not parts or size > _LONGEST:
        return None
    onesided, basis = node.attributes.get_int("onesided", 0), np.eye(size)
    points = None if length is None else edit.constant(length).item()
    transform: Any = (np.fft.irfft if onesided else np.fft.ifft) if inverse else np.fft.fft
    responses = [transform(basis * unit, points) for unit in (1, 1j)[:parts]]  # to the real and the imaginary part
    kept = responses[0].shape[1] // 2 + 1 if onesided and not inverse else None
    results = []
    for take in (np.real,) if onesided and inverse else (np.real, np.imag):
        terms = (_along(op, op.slice(x, -1, n, n + 1), axes, axis, take(r[:, :kept])) for n, r in enumerate(responses))
        results.append(op.add(*terms))
    return op.Concat(*results, axis=-1)


class DftAsMatMul(Lowering):
    rules: ClassVar[dict[str, Rule]] = {"DFT": _dft}


def _col2im(node: ir.Node, op: Ops) -> ir.Value | None:
    """Each of a block's places is one input channel of a transposed convolution, whose kernel puts it there."""
    x, image, block = inputs(node, 3)
    if (kernel := edit.constant(block)) is None:
        return None
    spatial, places = len(kernel), int(kernel.prod())
    strides, dilations = (np.array(node.attributes.get_ints(name, [1] * spatial)) for name in ("strides", "dilations"))
    begins, ends = np.reshape(node.attributes.get_ints("pads", [0] * 2 * spatial), (2, spatial))
    blocks = op.Add(op.Div(op.Add(image, begins + ends - dilations * (kernel - 1) - 1), strides), 1)
    settings = {"strides": strides.tolist(), "dilations": dilations.tolist()}
    columns = op.Reshape(x, op.Concat([-1, places], blocks, axis=0))  # each channel of each sample is a row

    def folded(values: ir.Value) -> ir.Value:
        return op.ConvTranspose(values, np.eye(places).reshape(places, 1, *kernel), **settings)

    # The kernel's zeros would turn an infinity into NaN in the places around it, so those are added by themselves.
    below, above = op.Less(columns, np.inf), op.Greater(columns, -np.inf)
    whole = folded(op.Where(op.And(below, above), columns, 0.0))
    for is_short, end in ((below, np.inf), (above, -np.inf)):
        whole = op.Add(whole, op.Where(op.Greater(folded(op.Where(is_short, 0.0, 1.0)), 0.5), end, 0.0))
    whole = op.Pad(whole, [0] * (spatial + 4) + strides.tolist())  # what no block reaches
    images = op.Slice(whole, begins, op.Add(image, begins), list(range(2, spatial + 2)))
    return op.Reshape(images, op.Concat(op.slice(op.Shape(x), 0, 0, 1), [-1], image, axis=0))


class Col2ImAsConvolution(Lowering):
    rules: ClassVar[dict[str, Rule]] = {"Col2Im": _col2im}


def _banded(op: Ops, x: ir.Value, axes: int, axis: int, matrix: Any) -> ir.Value:
    """Multiply by a matrix whose columns each have one run of weights. A matmul would spread an infinity as NaN."""
    is_used = matrix != 0
    first, last = is_used.argmax(0), len(matrix) - 1 - is_used[::-1].argmax(0)
    taps = first[:, None] + np.arange((last - first).max() + 1)
    places = np.minimum(taps, last[:, None])
    weights = matrix[places, np.arange(len(first))[:, None]] * (taps == places)
    picked = op.Gather(x, places.astype(np.int64), axis=axis)
    return op.reduce("Sum", op.Mul(picked, weights.reshape(*weights.shape, *[1] * (axes - axis - 1))), axis + 1)


def _antialiased(node: ir.Node, op: Ops) -> ir.Value | None:
    """A resize is one matrix for each axis. ONNX Runtime gives it, by resizing the identity."""
    x, _, scales, sizes = inputs(node, 4)
    if not node.attributes.get_int("antialias", 0) or not (axes := rank(x)):
        return None
    listed = [axis % axes for axis in node.attributes.get_ints("axes", range(axes))]
    targets = _known_sizes(sizes, len(listed)) if sizes is not None else edit.constant(scales)
    if targets is None or node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    for axis, target in zip(listed, targets, strict=True):
        size = static_size(inputs(node, 1)[0], axis)
        if target is None or target == (1 if sizes is None else size):
            continue
        if not size or size > _LONGEST:
            return None
        x = _banded(op, x, axes, axis, _resized_identity(node, op.opset, size, target, sizes is None))
    return x  # type: ignore[no-any-return]


def _known_sizes(sizes: ir.Value, count: int) -> list[int | None] | None:
    """Exporters join the input's own batch size and channels, which are None here, with constants."""
    if (constant := edit.constant(sizes)) is not None:
        return list(constant)
    join = sizes.producer()
    last = edit.constant(join.inputs[-1]) if join is not None and join.op_type == "Concat" else None
    return [None, None, *last] if last is not None and len(last) == count - 2 else None


def _resized_identity(node: ir.Node, opset: int, size: int, target: Any, is_scale: bool) -> Any:
    op, identity = Ops(node, opset, ir.DataType.FLOAT), ir.val("x", ir.DataType.FLOAT)
    how = [np.array([1, 1, 1, target], np.float32)] if is_scale else [None, [1, 1, size, int(target)]]
    resized = op.Resize(identity, None, *how, **attributes(node, "axes"))
    resized.name, resized.dtype = "y", ir.DataType.FLOAT
    weights = op.tape.initializers
    graph = ir.Graph([identity], [resized], nodes=op.tape.nodes, initializers=weights, opset_imports={"": opset})
    matrix = cpu.Runner(ir.Model(graph, ir_version=10))({"x": np.eye(size)[None, None]})["y"][0, 0]
    return matrix.astype(np.float64)


class AntialiasAsSums(Lowering):
    rules: ClassVar[dict[str, Rule]] = {"Resize": _antialiased}
