"""Equivalent forms of a network's first convolution. Its three channels leave most of a tensor core idle."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite

_FEW_CHANNELS = 4
_MULTIPLE = 8  # of channels, which tensor cores want in fp16


def _stems(model: ir.Model) -> list[tuple[ir.Node, Any]]:
    """Return the plain 2-D convolutions of few channels, each with its kernel."""
    found = []
    for node in model.graph:
        kernel = edit.constant(node.inputs[1]) if node.op_type == "Conv" else None
        if kernel is not None and kernel.ndim == 4 and kernel.shape[1] <= _FEW_CHANNELS:
            plain = node.attributes.get_int("group", 1) == 1 and set(node.attributes.get_ints("dilations", [1])) == {1}
            if plain and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET":
                found.append((node, kernel))
    return found


def _rewire(node: ir.Node, op: Ops, source: ir.Value | None, kernel: Any, **attributes: list[int]) -> None:
    """Make a convolution read `source`, with its channels padded, and use another kernel."""
    extra = -kernel.shape[1] % _MULTIPLE
    node.replace_input_with(0, op.Pad(source, [0, 0, 0, 0, 0, extra, 0, 0]) if extra else source)
    padded = np.ascontiguousarray(np.pad(kernel, [(0, 0), (0, extra), (0, 0), (0, 0)]))
    node.replace_input_with(1, op.constant(padded))
    op.insert_before(node, f"{node.name}/stem")
    for name, values in attributes.items():
        node.attributes[name] = ir.AttrInt64s(name, values)


class PadChannels(Rewrite):
    """Add channels of zeros up to a multiple of 8."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node, kernel in _stems(model):
            _rewire(node, Ops(), node.inputs[0], kernel)
            yield node.name


class SpaceToDepth(Rewrite):
    """Fold a convolution's stride into its channels, padded to a multiple of 8."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        edit.infer_types(model)
        for node, kernel in _stems(model):
            source = node.inputs[0]
            assert source is not None
            block, other = node.attributes.get_ints("strides", [1, 1])
            sizes = [size for size in (source.shape or [])[2:] if isinstance(size, int) and size % block == 0]
            if block == 1 or block != other or len(sizes) != 2:
                continue
            pads = list(node.attributes.get_ints("pads", [0, 0, 0, 0]))
            # The kernel grows in front until the padding is whole blocks, and behind until it is whole blocks itself.
            fronts = [-pad % block for pad in pads[:2]]
            grown = [(front, -(front + taps) % block) for front, taps in zip(fronts, kernel.shape[2:], strict=True)]
            wide = np.pad(kernel, [(0, 0), (0, 0), *grown])
            count, channels, rows, columns = (*wide.shape[:2], wide.shape[2] // block, wide.shape[3] // block)
            folded = wide.reshape(count, channels, rows, block, columns, block).transpose(0, 3, 5, 1, 2, 4)
            folded = folded.reshape(count, -1, rows, columns)
            before = [(pad + front) // block for pad, front in zip(pads, fronts, strict=False)]
            outputs = [(sizes[i] + pads[i] + pads[i + 2] - kernel.shape[2 + i]) // block + 1 for i in (0, 1)]
            after = [outputs[i] - 1 + folded.shape[2 + i] - sizes[i] // block - before[i] for i in (0, 1)]
            if min(after) < 0:
                continue
            blocks = (op := Ops()).SpaceToDepth(source, blocksize=block)
            _rewire(node, op, blocks, folded, strides=[1, 1], kernel_shape=[rows, columns], pads=[*before, *after])
            yield node.name
