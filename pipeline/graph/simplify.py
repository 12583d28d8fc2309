"""Simplify a graph with onnxsim, keeping its inputs, outputs and dynamic axes."""

import contextlib
import inspect
import io
from collections import Counter
from collections.abc import Collection

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline import registry
from pipeline.errors import import_without
from pipeline.graph import edit, files, large_initializers, opsets
from pipeline.graph.rewrites import attention, preparing
from pipeline.graph.rewrites.base import rewrite_named

_OLDEST_OPSET = 13
_UPGRADED_OPSET = 17
_OLDEST_LOWERED_OPSET = 11  # the rewrites write Round, and Clip and Pad with inputs
# These suit ONNX Runtime: some write its own operators, and some hide the patterns that TensorRT fuses.
_SKIPPED = ["fuse_attention", "fuse_gqa", "fuse_rope", "fuse_qkv", "fuse_matmul_add_bias_into_gemm_batched"]


def fit_for_lowering(model: ir.Model) -> ir.Model:
    is_too_old = model.opset_imports.get("", _OLDEST_LOWERED_OPSET) < _OLDEST_LOWERED_OPSET
    return opsets.raised(model, _OLDEST_LOWERED_OPSET) if is_too_old else model


def prepare(model: ir.Model) -> list[str]:
    """Do what TensorRT needs, whether or not onnxsim runs. Return the tensors that were narrowed to float32."""
    passes.InlinePass()(model)
    edit.infer_types(model)
    preparing.CastUint8First().apply(model)
    preparing.RespellDefaults().apply(model)
    return preparing.NarrowFloat64().apply(model).changed


def lower(model: ir.Model, skipped: Collection[str] = ()) -> Counter[str]:
    """Rewrite the operators that TensorRT lacks. Return how many nodes each rewrite has replaced."""
    names = [name for name in registry.LOWERINGS if name not in skipped]
    return +Counter({name: len(rewrite_named(name).apply(model).changed) for name in names})


def lowered_operators() -> set[str]:
    return {operator for name in registry.LOWERINGS for operator in getattr(rewrite_named(name), "rules", ())}


def simplified(model: ir.Model) -> ir.Model:
    """Return a simpler model. This uses up `model`."""
    held = large_initializers.hold_back(model) if files.is_large(model) else {}  # TensorRT folds them itself
    ir.external_data.load_to_model(model)
    model.ir_version = max(model.ir_version, 7)
    proto = ir.to_proto(model)
    if model.opset_imports.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
        proto = onnx.version_converter.convert_version(proto, _UPGRADED_OPSET)
    simplify = import_without("onnxsim", hidden="torch").simplify  # PyTorch takes seconds, and is not used here
    unproved = {"certify": False} if "certify" in inspect.signature(simplify).parameters else {}  # from 0.8 on
    # onnxsim's own check runs at batch 1 only, so the stage does the checking. Folding is bounded so that
    # a Tile or Expand does not become a huge constant.
    with contextlib.redirect_stdout(io.StringIO()):
        proto, _ = simplify(proto, check_n=0, skipped_optimizers=_SKIPPED, tensor_size_threshold="256MB", **unproved)
    result = ir.serde.deserialize_model(proto)
    if (
        added := {node.domain for node in result.graph.all_nodes()}
        - {node.domain for node in model.graph.all_nodes()}
        - {""}
    ):
        raise ValueError(f"it wrote operators of {', '.join(added)}, which TensorRT lacks")
    large_initializers.put_back(result, held)
    edit.name_nodes(result)
    edit.infer_types(result)
    preparing.RespellDefaults().apply(result)  # raising the opset can write them again
    attention.MoveNanGuards().apply(result)
    attention.MergeScales().apply(result)
    passes.RemoveUnusedNodesPass()(result)
    passes.NameFixPass()(result)
    result.metadata_props.clear()
    return result
