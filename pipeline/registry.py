"""The values of `framework`, `backend` and `path` in params.yaml, each with its other spellings.

Each names a module in `pipeline.sources`, `pipeline.backends` or `pipeline.paths`, whose `SPEC` declares what it needs
and can do. To add one, write that module and add a line here.
"""

from __future__ import annotations

import importlib
from typing import Any

SOURCES = {
    "torch": ("pytorch",),
    "tensorflow": ("tf", "keras"),
    "onnx": (),
    "paddle": ("paddlepaddle",),
}
TASKS = {  # each names a module in `pipeline.tasks`
    "embedding": ("feature-extraction", "sentence-similarity"),
    "reranking": ("text-ranking",),
    "classification": (),
    "token-classification": ("ner",),
    "question-answering": (),
    "detection": ("object-detection",),
    "generation": ("text-generation",),
    "speech-to-text": ("automatic-speech-recognition", "speech_to_text"),
}
BACKENDS = {  # `backend: auto` takes the first that can build here, and otherwise the last
    "tensorrt": ("trt",),
    "rtx": (),
}
PATHS = {  # the first is the default
    "onnx": (),
    "torch-tensorrt": ("torch_tensorrt",),
    "tf-trt": ("tf_trt", "tftrt"),
    "network": (),
}
# The values of `skip_rewrites`, each with its class. `simplify` runs these in order, as every TensorRT needs them.
LOWERINGS = {
    "quantized": "graph.rewrites.quantized:ComputeQuantizedInFloat",
    "ort-fused": "graph.rewrites.fused:UnfuseOrtOperators",
    "int32-bias": "graph.rewrites.quantized:DequantizeBiases",
    "functions": "graph.rewrites.defined:ExpandFunctions",
    "sequences": "graph.rewrites.sequences:UnrollSequences",
    "nms-guard": "detection.nms_guard:RemoveNmsGuards",
    "scatter": "graph.rewrites.scatter:ReduceScatters",
    "dft": "graph.rewrites.linear:DftAsMatMul",
    "col2im": "graph.rewrites.linear:Col2ImAsConvolution",
    "deform-conv": "graph.rewrites.deformable:DeformConvAsGridSample",
    "antialias": "graph.rewrites.linear:AntialiasAsSums",
    "tf-nearest": "graph.rewrites.misread:NearestAsHalfPixel",
    "einsum": "graph.rewrites.misread:EinsumInLowerCase",
    "bits": "graph.rewrites.bits:BitsAsArithmetic",
    "ceil-mode": "graph.rewrites.misread:PoolWithoutCeilMode",
    "rnn-layout": "graph.rewrites.misread:SequenceAxisFirst",
    "uint8": "graph.rewrites.unsigned:Uint8AsInt32",
}
REWRITES = LOWERINGS | {  # `build` runs those of these that the backend's `Parser` names
    "conv-transpose-3d": "graph.rewrites.convolutions:UpsamplingAsConvolution",
    "conv-pairs": "graph.rewrites.convolutions:MergePointwisePairs",
    "routers": "graph.rewrites.routers:RankInThreeAxes",
    "grid-heads": "graph.rewrites.heads:MergeHeadsFirst",
    "small-gru": "graph.rewrites.misread:WidenSmallGrus",
    "group-norm": "graph.rewrites.norms:ExpandGroupNorms",
    "rnn-input": "graph.rewrites.misread:SeparateRecurrentInputs",
    "fixed-nms": "detection.fixed_nms:FixNmsSize",
    "roi-levels": "detection.roi_levels:PoolAtEveryLevel",
    "roi-align": "detection.roi_align:RoiAlignAsGather",
    "bicubic": "graph.rewrites.explicit:RespellCubic",
    "opset-17": "graph.rewrites.opset17:LowerToOpset17",
    "shape-slices": "graph.rewrites.explicit:SliceShapes",
    "layer-norm-bias": "graph.rewrites.explicit:AddLayerNormBias",
    "kernel-shapes": "graph.rewrites.explicit:StateKernelShapes",
    "quantizer-defaults": "graph.rewrites.explicit:StateQuantizerDefaults",
    "one-sided-clip": "graph.rewrites.explicit:OneSidedClips",
    "space-to-depth": "graph.rewrites.stem:SpaceToDepth",
    "fused-qkv": "graph.rewrites.transformer:FuseQkv",
    "grid-bias": "graph.rewrites.grid_bias:GridBiasAsMatMul",
    "sigmoid-gelu": "graph.rewrites.transformer:GeluWithSigmoid",
}
AUTO = "auto"


def spec_in(package: str, name: str) -> Any:
    return importlib.import_module(f"{package}.{name.replace('-', '_')}").SPEC
