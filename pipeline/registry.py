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
    "classification": (),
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
REWRITES = (  # the values of `skip_rewrites`, in the order of the catalogue
    "quantized",
    "ort-fused",
    "int32-bias",
    "functions",
    "sequences",
    "nms-guard",
    "scatter",
    "dft",
    "col2im",
    "deform-conv",
    "antialias",
    "tf-nearest",
    "einsum",
    "bits",
    "ceil-mode",
    "rnn-layout",
    "conv-transpose-3d",
    "conv-pairs",
    "routers",
    "small-gru",
    "fixed-nms",
    "roi-levels",
    "roi-align",
    "bicubic",
    "opset-17",
    "shape-slices",
    "layer-norm-bias",
    "kernel-shapes",
    "quantizer-defaults",
)
AUTO = "auto"


def spec_in(package: str, name: str) -> Any:
    return importlib.import_module(f"{package}.{name.replace('-', '_')}").SPEC
