"""TensorRT 8.6, 10 and 11, for data-centre GPUs and Jetson."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from pipeline.backends.base import BackendSpec, ContextFactory, Parser, Release, release

_FIRST_WITH = {"bf16": "10.0", "fp8": "10.0", "strip_weights": "10.0", "weight_streaming": "10.1"}
_PARSER_OF_8 = Parser(
    rewrites=(
        "fixed-nms",
        "roi-levels",
        "roi-align",
        "opset-17",
        "shape-slices",
        "layer-norm-bias",
        "kernel-shapes",
        "quantizer-defaults",
    ),
    newest_opset=17,
    unlisted_operators=("NonMaxSuppression", "NonZero", "RoiAlign"),
    ignored_attributes=dict.fromkeys(("ScatterElements", "ScatterND"), "reduction"),
)


# pip's TensorRT lacks the plugin library of RoiAlign, and builds a cubic GridSample as nearest.
_LATER_PARSER = Parser(rewrites=("roi-align", "bicubic"))


def _is_8(version: str) -> bool:
    return release(version) < (10, 0)


class TensorRT(BackendSpec):
    name = "tensorrt"
    title = "TensorRT"
    module = "tensorrt"
    lean_module = "tensorrt_lean"
    torch_tensorrt_package = "torch-tensorrt"
    oldest = (8, 6)
    own_options = ("hardware_compatibility", "version_compatible", "dla", "timing_cache", "sparsity")
    portable = False
    times_tactics = True
    compiles_at_run_time = False
    has_plugin_layers = True
    served_by_triton = True

    def least_compute_capability(self, version: str) -> Release:
        return (6, 0) if _is_8(version) else (7, 0) if release(version) < (10, 5) else (7, 5)

    def is_last_resort(self, version: str) -> bool:
        return _is_8(version)

    def takes_many_profiles(self, version: str) -> bool:
        """8.6 cannot load a transformer that has more than a few (NVIDIA/TensorRT#2977)."""
        return not _is_8(version)

    def lacks(self, version: str) -> Mapping[str, str]:
        return {name: first for name, first in _FIRST_WITH.items() if release(version) < release(first)}

    def parser(self, version: str) -> Parser:
        return _PARSER_OF_8 if _is_8(version) else _LATER_PARSER

    def why_gpu(self, precision: str, options: Mapping[str, object], version: str | None) -> str | None:
        return "TensorRT, unlike `backend: rtx`, builds only on a GPU"

    def register_plugins(self, api: Any, logger: Any) -> None:
        if hasattr(api, "init_libnvinfer_plugins"):  # the lean runtime has none
            api.init_libnvinfer_plugins(logger, "")

    def context_factory(self, api: Any, engine: Any) -> tuple[ContextFactory, Any]:
        if _is_8(api.__version__):
            return engine.create_execution_context_without_device_memory, None
        strategy = api.ExecutionContextAllocationStrategy.USER_MANAGED
        return functools.partial(engine.create_execution_context, strategy), None


SPEC = TensorRT()
