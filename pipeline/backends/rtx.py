"""TensorRT-RTX 1.4 to 1.7, which builds portable engines without a GPU and compiles their kernels on load."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from pipeline.backends import tensorrt
from pipeline.backends.base import BackendSpec, ContextFactory, Parser, Release, release

_RUNS_ON_HOPPER = "1.4.0.76"


class Rtx(BackendSpec):
    name = "rtx"
    title = "TensorRT-RTX"
    module = "tensorrt_rtx"
    torch_tensorrt_package = "torch-tensorrt-rtx"
    oldest = (1, 4)
    own_options = ("architectures",)
    portable = True
    times_tactics = False
    compiles_at_run_time = True
    has_plugin_layers = False
    served_by_triton = False
    unsupported_operators = ("NonZero", "NonMaxSuppression")  # the size of their outputs depends on the data

    def least_compute_capability(self, version: str) -> Release:
        return (7, 5)

    def runs_on(self, version: str, compute_capability: str) -> bool:
        refuses = compute_capability == "9.0" and release(version) >= (1, 7)
        return not refuses and super().runs_on(version, compute_capability)

    def parser(self, version: str) -> Parser:
        for_wrong_kernels = (
            ("conv-transpose-3d", "conv-pairs", "routers", "grid-heads", "small-gru", "group-norm")
            if release(version) < (1, 5)
            else ()
        )
        for_old_parser = ("bicubic",) if release(version) < (1, 7) else ()
        return Parser(
            rewrites=("fixed-nms", "roi-align", "rnn-input", "one-sided-clip", *for_old_parser, *for_wrong_kernels),
            faster=("space-to-depth", "fused-qkv", "sigmoid-gelu", "grid-bias"),
        )

    def why_gpu(self, precision: str, options: Mapping[str, object], version: str | None) -> str | None:
        if options.get("refit") or options.get("strip_weights"):
            return "TensorRT-RTX builds refittable and stripped engines only on a GPU"
        if precision in ("int8", "fp8") and version and release(version) < (1, 5):
            return f"TensorRT-RTX 1.4, unlike later releases, builds {precision} only on a GPU"
        return None

    def why_no_int8_convolutions(self, version: str) -> str | None:
        if release(version) < (1, 7):
            return f"TensorRT-RTX {version} builds no int8 convolutions; RTX 1.7 and `backend: tensorrt` can"
        return None

    def ignores_tf32_flag(self, version: str) -> bool:
        return release(version) < (1, 5)

    def default_aux_streams(self, version: str) -> int | None:
        return 0 if release(version) < (1, 5) else None

    def context_factory(self, api: Any, engine: Any) -> tuple[ContextFactory, Any]:
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(api.ExecutionContextAllocationStrategy.USER_MANAGED)
        # By default RTX starts a new shape on slower generic kernels, and a CUDA graph would keep those for good.
        config.dynamic_shapes_kernel_specialization_strategy = api.DynamicShapesKernelSpecializationStrategy.EAGER
        kernels = config.create_runtime_cache()
        config.set_runtime_cache(kernels)
        return functools.partial(engine.create_execution_context, config), kernels

    def unsupported_gpu_advice(self, error: str, compute_capability: str) -> str | None:
        if "compute capabilit" not in error.lower():
            return None
        advice = f"Install TensorRT (`{tensorrt.SPEC.install_command()}`), which `backend: auto` then takes"
        if compute_capability == "9.0":
            advice += (
                ", or the RTX release that runs on this card, though NVIDIA does not list it as supported "
                f"(`{self.install_command(_RUNS_ON_HOPPER)}`)"
            )
        return advice


SPEC = Rtx()
