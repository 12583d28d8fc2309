"""TensorRT 10 and 11, for data-centre GPUs and Jetson."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from pipeline.backends.base import BackendSpec, ContextFactory, Release, release


class TensorRT(BackendSpec):
    name = "tensorrt"
    title = "TensorRT"
    module = "tensorrt"
    lean_module = "tensorrt_lean"
    torch_tensorrt_package = "torch-tensorrt"
    oldest = (10, 0)
    own_options = ("hardware_compatibility", "version_compatible", "dla", "timing_cache", "sparsity")
    portable = False
    times_tactics = True
    compiles_at_run_time = False
    has_plugin_layers = True
    served_by_triton = True

    def least_compute_capability(self, version: str) -> Release:
        return (7, 0) if release(version) < (10, 5) else (7, 5)

    def why_gpu(self, precision: str, options: Mapping[str, object], version: str | None) -> str | None:
        return "TensorRT, unlike `backend: rtx`, builds only on a GPU"

    def register_plugins(self, api: Any, logger: Any) -> None:
        if hasattr(api, "init_libnvinfer_plugins"):  # the lean runtime has none
            api.init_libnvinfer_plugins(logger, "")

    def context_factory(self, api: Any, engine: Any) -> tuple[ContextFactory, Any]:
        strategy = api.ExecutionContextAllocationStrategy.USER_MANAGED
        return functools.partial(engine.create_execution_context, strategy), None


SPEC = TensorRT()
