"""The graph passes that have names. docs/operators.md describes them for users."""

from pipeline.graph import explicit, opset17
from pipeline.graph.lowering import (
    bits,
    convolutions,
    defined,
    deformable,
    fixed_nms,
    fused,
    linear,
    misread,
    nms_guard,
    quantized,
    roi_align,
    roi_levels,
    routers,
    scatter,
    sequences,
)
from pipeline.graph.passes import Rewrite

# Every TensorRT needs these. `simplify` runs them, and checks the result against the source model.
LOWERINGS: dict[str, type[Rewrite]] = {
    "quantized": quantized.ComputeQuantizedInFloat,
    "ort-fused": fused.UnfuseOrtOperators,
    "int32-bias": quantized.DequantizeBiases,
    "functions": defined.ExpandFunctions,
    "sequences": sequences.UnrollSequences,
    "nms-guard": nms_guard.RemoveNmsGuards,
    "scatter": scatter.ReduceScatters,
    "dft": linear.DftAsMatMul,
    "col2im": linear.Col2ImAsConvolution,
    "deform-conv": deformable.DeformConvAsGridSample,
    "antialias": linear.AntialiasAsMatMul,
    "tf-nearest": misread.NearestAsHalfPixel,
    "einsum": misread.EinsumInLowerCase,
    "bits": bits.BitsAsArithmetic,
    "ceil-mode": misread.PoolWithoutCeilMode,
    "rnn-layout": misread.SequenceAxisFirst,
}
LOWERED_OPERATORS = {operator for lowering in LOWERINGS.values() for operator in getattr(lowering, "rules", ())}
# Only some backends or releases need these. A backend's `Parser` names them, and `build` runs them.
PASSES: dict[str, type[Rewrite]] = {
    "conv-transpose-3d": convolutions.UpsamplingAsConvolution,
    "conv-pairs": convolutions.MergePointwisePairs,
    "routers": routers.RankInThreeAxes,
    "small-gru": misread.WidenSmallGrus,
    "fixed-nms": fixed_nms.FixNmsSize,
    "roi-levels": roi_levels.PoolAtEveryLevel,
    "roi-align": roi_align.RoiAlignAsGather,
    "bicubic": explicit.RespellCubic,
    "opset-17": opset17.LowerToOpset17,
    "shape-slices": explicit.SliceShapes,
    "layer-norm-bias": explicit.AddLayerNormBias,
    "kernel-shapes": explicit.StateKernelShapes,
    "quantizer-defaults": explicit.StateQuantizerDefaults,
}
