"""The graph passes that only some backends or releases need. A backend's `Parser` names them, and `build` runs them."""

from pipeline.graph import explicit, opset17
from pipeline.graph.passes import Rewrite

PASSES: dict[str, type[Rewrite]] = {
    "opset-17": opset17.LowerToOpset17,
    "shape-slices": explicit.SliceShapes,
    "layer-norm-bias": explicit.AddLayerNormBias,
    "kernel-shapes": explicit.StateKernelShapes,
    "quantizer-defaults": explicit.StateQuantizerDefaults,
}
