"""Convert with tf2onnx, and give the result true and steady names."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.config.model import ExportSettings
from pipeline.errors import PipelineError, require
from pipeline.graph import canonical, edit
from pipeline.graph.passes import Rewrite

DEFAULT_OPSET = 17  # gives cleaner graphs than 18
# tf2onnx adds and merges nodes of these kinds, and which one's name survives changes from run to run.
_BOOKKEEPING = frozenset(
    (
        "Cast",
        "Concat",
        "Constant",
        "Gather",
        "Identity",
        "Reshape",
        "Shape",
        "Slice",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    )
)


def convert(
    entry: str,
    arguments: tuple[Any, ...],
    nchw: list[str],
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    settings: ExportSettings,
) -> tuple[ir.Model, str]:
    """Call one of tf2onnx's entry points. The names are mapped as in `canonical.rename_ends`."""
    tf2onnx = require("tf2onnx", extra="tensorflow")
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    opset = settings.opset or DEFAULT_OPSET
    proto, _ = getattr(tf2onnx.convert, entry)(*arguments, opset=opset, inputs_as_nchw=nchw)
    model = ir.from_proto(proto)
    ErfcAsErf().apply(model)
    # tf2onnx copies an operation that it cannot convert into the graph as it is.
    unknown = [node for node in model.graph.all_nodes() if not node.domain and not onnx.defs.has(node.op_type)]
    if unknown:
        listed = "".join(f"\n  {edit.label(node)}" for node in unknown)
        raise PipelineError(
            f"tf2onnx cannot convert these operations:{listed}\nRewrite them, or move them to the host."
        )
    canonical.rename_ends(model, inputs, outputs)
    canonical.rename_by_position(model, _layer_of)
    return model, "tf2onnx"


class ErfcAsErf(Rewrite):
    """Write Erfc as 1 - Erf. Keras uses it for GELU, and ONNX lacks it."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        for node in [node for node in model.graph.all_nodes() if node.op_type == "Erfc"]:
            (source,), tape = node.inputs, ir.tape.Tape()
            assert source is not None and isinstance(node.graph, ir.Graph)
            one = tape.op(
                "Constant", [], {"value": ir.tensor(np.ones((), (source.dtype or ir.DataType.FLOAT).numpy()))}
            )
            difference = tape.op("Sub", [one, tape.op("Erf", [source], name=f"{node.name}_erf")], name=node.name)
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [difference])
            yield node.name


def _layer_of(node: ir.Node) -> str:
    """Return the layer that a node came from, where that is steady."""
    name = node.name or ""
    if node.op_type in _BOOKKEEPING or re.search(r"__\d+", name):
        return ""
    return "/".join(part for part in name.split(";")[0].split("/")[:-1] if "PartitionedCall" not in part)
