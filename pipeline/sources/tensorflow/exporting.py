"""Convert with tf2onnx, and give the result true and steady names."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from pipeline.config.model import ExportSettings
from pipeline.errors import PipelineError, require
from pipeline.graph import canonical, edit
from pipeline.graph.ops import Ops
from pipeline.graph.rewrites.base import Rewrite
from pipeline.graph.rewrites.preparing import MOVES_DATA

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
    ResizeInFloat().apply(model)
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
            op = Ops(node)
            op.replace(node, [op.Sub(1.0, op.Erf(*node.inputs))])
            yield node.name


class ResizeInFloat(Rewrite):
    """TensorFlow interpolates integers to floats. tf2onnx leaves out that Cast."""

    def rewrite(self, model: ir.Model) -> Iterator[str | None]:
        nodes = [node for node in model.graph.all_nodes() if node.op_type == "Resize"]
        for node in (node for node in nodes if node.attributes.get_string("mode", "nearest") != "nearest"):
            source = first = node.inputs[0]
            while (
                first is not None
                and first.dtype is None
                and (before := first.producer())
                and before.op_type in MOVES_DATA
            ):
                first = before.inputs[0]
            if source is not None and first is not None and first.dtype is not None and first.dtype.is_integer():
                assert isinstance(node.graph, ir.Graph)
                node.graph.insert_before(node, cast := edit.cast(source, ir.DataType.FLOAT, f"{node.name}_float"))
                node.replace_input_with(0, cast.outputs[0])
                yield node.name


def _layer_of(node: ir.Node) -> str:
    """Return the layer that a node came from, where that is steady."""
    name = node.name or ""
    if node.op_type in _BOOKKEEPING or re.search(r"__\d+", name):
        return ""
    return "/".join(part for part in name.split(";")[0].split("/")[:-1] if "PartitionedCall" not in part)
