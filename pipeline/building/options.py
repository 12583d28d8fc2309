"""Set `build:` options on a builder's configuration. One that this TensorRT lacks is an error."""

from __future__ import annotations

from typing import Any

from pipeline.config.build import Build
from pipeline.console import warn
from pipeline.errors import BadSetting
from pipeline.runtime.trt import Backend


def _member(backend: Backend, option: str, enum: str, name: str) -> Any:
    members = getattr(getattr(backend.api, enum, None), "__members__", {})
    if name not in members:
        raise BadSetting(("build", option), f"{backend} has no {enum}.{name}. Remove this, or change the release.")
    return members[name]


def configure(backend: Backend, builder: Any, options: Build) -> Any:
    api, config = backend.api, builder.create_builder_config()
    if backend.profile_sharing is not None:
        config.set_preview_feature(backend.profile_sharing, True)
    if options.workspace is not None:
        config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, options.workspace)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    streams = backend.spec.default_aux_streams(backend.version) if options.aux_streams is None else options.aux_streams
    if streams is not None:
        config.max_aux_streams = streams
    if not options.tf32:
        config.clear_flag(api.BuilderFlag.TF32)
        if backend.spec.ignores_tf32_flag(backend.version):
            warn(f"On an H200, {backend} uses TF32 even with `tf32: false`. Check the error that you get.")
    flags = {
        "sparsity": ["SPARSE_WEIGHTS"],
        "version_compatible": ["VERSION_COMPATIBLE"],
        "refit": ["REFIT"],
        # The promise of the same weights lets TensorRT optimize as if the engine were whole.
        "strip_weights": ["STRIP_PLAN"] if options.refit else ["STRIP_PLAN", "REFIT_IDENTICAL"],
        "weight_streaming": ["WEIGHT_STREAMING"],
    }
    for option, names in flags.items():
        for name in names if getattr(options, option) else ():
            config.set_flag(_member(backend, option, "BuilderFlag", name))
    if level := options.hardware_compatibility:
        config.hardware_compatibility_level = _member(
            backend, "hardware_compatibility", "HardwareCompatibilityLevel", level.upper()
        )
    if options.architectures:
        config.num_compute_capabilities = len(options.architectures)
    for index, number in enumerate(options.architectures):
        target = _member(backend, "architectures", "ComputeCapability", f"SM{number.replace('.', '')}")
        if not config.set_compute_capability(target, index):
            raise BadSetting(("build", "architectures"), f"{backend} refuses {number}: {backend.take_errors()}")
    if options.dla:
        _use_dla(backend, builder, config, options)
    return config


def needs_weak_typing(backend: Backend, options: Build | None) -> bool:
    """TensorRT 8.6 has no strong typing, and 10 puts only weakly typed networks on a DLA."""
    return not backend.has_strong_typing or bool(options and options.dla and hasattr(backend.api.BuilderFlag, "FP16"))


def _use_dla(backend: Backend, builder: Any, config: Any, options: Build) -> None:
    assert options.dla
    if options.dla.core >= builder.num_DLA_cores:
        problem = f"{backend} finds {builder.num_DLA_cores} DLA cores here, so none is number {options.dla.core}."
        raise BadSetting(("build", "dla"), f"{problem} Build on a Jetson that has one, or remove this.")
    config.default_device_type, config.DLA_core = backend.api.DeviceType.DLA, options.dla.core
    if options.dla.gpu_fallback:
        config.set_flag(backend.api.BuilderFlag.GPU_FALLBACK)
