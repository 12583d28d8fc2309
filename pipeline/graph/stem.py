"""Equal forms of a network's first convolution. Its three channels leave most of a tensor core idle."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit

_FEW_CHANNELS = 4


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


def _rewire(model: ir.Model, node: ir.Node, chain: edit.Chain, kernel: Any, **attributes: list[int]) -> None:
    model.graph.insert_before(node, chain.nodes)
    node.replace_input_with(0, chain.value)
    node.replace_input_with(1, edit.weight(model.graph, f"{chain.value.name}/kernel", np.ascontiguousarray(kernel)))
    for name, values in attributes.items():
        node.attributes[name] = ir.AttrInt64s(name, values)


def pad_channels(model: ir.Model, multiple: int) -> bool:
    """Add channels of zeros up to a multiple. Return whether anything changed."""
    stems = [(node, kernel) for node, kernel in _stems(model) if kernel.shape[1] % multiple]
    for node, kernel in stems:
        extra = -kernel.shape[1] % multiple
        assert node.inputs[0] is not None
        chain = edit.Chain(model.graph, node.inputs[0], f"{node.name}/pad")
        chain.add("Pad", np.array([0, 0, 0, 0, 0, extra, 0, 0], np.int64))
        _rewire(model, node, chain, np.pad(kernel, [(0, 0), (0, extra), (0, 0), (0, 0)]))
    return bool(stems)


def space_to_depth(model: ir.Model, multiple: int = 8) -> bool:
    """Fold a convolution's stride into its channels, padded to a multiple. Return whether anything changed."""
    edit.infer_types(model)
    changed = False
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
        chain = edit.Chain(model.graph, source, f"{node.name}/fold")
        chain.add("SpaceToDepth", blocksize=block)
        if extra := -folded.shape[1] % multiple:
            chain.add("Pad", np.array([0, 0, 0, 0, 0, extra, 0, 0], np.int64))
            folded = np.pad(folded, [(0, 0), (0, extra), (0, 0), (0, 0)])
        _rewire(model, node, chain, folded, strides=[1, 1], kernel_shape=[rows, columns], pads=[*before, *after])
        changed = True
    return changed
