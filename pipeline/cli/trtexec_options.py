"""Turn the other flags of trtexec and onnx2trt into an engine's settings."""

from __future__ import annotations

import fnmatch
import itertools
import re
from argparse import Namespace
from typing import Any

import onnx_ir as ir

from pipeline import backends
from pipeline.cli.convert_flags import NO_EFFECT
from pipeline.console import say, warn
from pipeline.errors import SettingsError
from pipeline.workflow import host

_COMPATIBILITY = {"ampere+": "ampere_plus", "sameComputeCapability": "same_compute_capability"}


def settings_of(options: Namespace, profiles: list[dict[str, Any]], graph: ir.Graph, is_fp16: bool) -> dict[str, Any]:
    """`is_fp16` says that the file is in fp16 already."""
    if idle := [f"--{flag}" for flag in NO_EFFECT if getattr(options, flag)]:
        say(f"These have no effect on the engine: {', '.join(idle)}.")
    settings = {
        "precision": _precision(options),
        "backend": options.backend,
        "build": _build(options) | {"profiles": profiles},
        "plugins": options.plugins or None,
        "io": _io(options, graph),
        "keep_fp32": _kept(",".join(filter(None, (options.layerPrecisions, options.layerOutputTypes)))),
        "validate": options.maxError and {"max_error": options.maxError},
    }
    if is_fp16 and settings["precision"] == "fp32":
        say("The file is in fp16 already. It is built as it is, and held to the tolerance of fp16.")
        settings |= {"precision": "fp16", "repair": False, "keep_fp32": {"patterns": [".*"]}}
    return settings


def _build(options: Namespace) -> dict[str, Any]:
    pools = options.memPoolSize or (options.workspace and f"workspace:{options.workspace}")
    capabilities = (options.computeCapabilities or "").replace(".", "").split(",")
    return {
        "workspace": workspace(pools) if pools else options.workspace_bytes,
        "optimization_level": options.builderOptimizationLevel,
        "aux_streams": options.maxAuxStreams,
        "tf32": not options.noTF32,
        "sparsity": options.sparsity == "enable" and _has(options, "sparsity", "--sparsity"),
        "timing_cache": False if options.noBuilderCache and _has(options, "timing_cache", "--noBuilderCache") else None,
        "hardware_compatibility": _COMPATIBILITY.get(options.hardwareCompatibilityLevel),
        "architectures": [f"{number[:-1]}.{number[-1]}" for number in capabilities if number],
        "version_compatible": options.versionCompatible,
        "refit": options.refit,
        "strip_weights": options.stripWeights,
        "weight_streaming": options.allowWeightStreaming,
        "dla": options.useDLACore is not None
        and {"core": options.useDLACore, "gpu_fallback": options.allowGPUFallback},
    }


def _has(options: Namespace, option: str, flag: str) -> bool:
    """For an option that changes only the speed, it is no error if the backend lacks it."""
    backend = backends.named(host.usable_backend(options.backend))
    if option not in backend.own_options:
        say(f"{flag} has no effect on {backend.title}.")
    return option in backend.own_options


def _io(options: Namespace, graph: ir.Graph) -> str | None:
    types = []
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    for flag, tensors in {"inputIOFormats": inputs, "outputIOFormats": list(graph.outputs)}.items():
        formats = [item.strip().partition(":") for item in (getattr(options, flag) or "fp32:chw").split(",")]
        for kind, _, layout in formats:
            if kind not in ("fp32", "fp16", "int32", "int64", "bool", "uint8") or layout not in ("chw", ""):
                raise SettingsError(f"--{flag}: an engine's tensors are fp32:chw or fp16:chw, not {kind}:{layout}.")
        for (kind, _, _), tensor in zip(itertools.cycle(formats), tensors if getattr(options, flag) else ()):
            dtype = tensor.dtype.numpy().name if tensor.dtype else kind
            if not kind.startswith("fp") and kind.rstrip("3264") != dtype.rstrip("3264"):
                raise SettingsError(
                    f"--{flag}: '{tensor.name}' is {dtype}, and cannot become {kind}. Change the model; "
                    "for uint8 images, use `preprocess` in a project."
                )
        types += [kind for kind, _, _ in formats if kind.startswith("fp")]
    if len(set(types)) > 1:
        raise SettingsError("All float inputs and outputs have one type. Give fp16:chw to both IOFormats, or neither.")
    return "fp16" if "fp16" in types else None


def _kept(text: str | None) -> dict[str, list[str]] | None:
    """Take the nodes that are to stay in fp32. The others have the engine's precision anyway."""
    named = (item.strip().rpartition(":") for item in (text or "").split(","))
    patterns = ["^" + fnmatch.translate(name.strip("'\"")) for name, _, kind in named if kind == "fp32"]
    return {"patterns": patterns} if patterns else None


def workspace(pools: str) -> int | None:
    """Read `workspace:4096` or `workspace:4G`. With no unit it is MiB."""
    size = None
    for pool in pools.split(","):
        if not (found := re.fullmatch(r"(\w+):(\d+(?:\.\d+)?)(?:([KMG])(?:i?B)?|(B))?", pool.strip(), re.IGNORECASE)):
            raise SettingsError(f"--memPoolSize: expected workspace:SIZE, such as workspace:4096 or 4G, not '{pool}'.")
        if found[1] == "workspace":
            size = int(float(found[2]) * 1024 ** "BKMG".index((found[3] or found[4] or "M").upper()))
        else:
            warn(f"--memPoolSize: only the workspace is set, and {found[1]} keeps TensorRT's default.")
    return size


def _precision(options: Namespace) -> str:
    """`--int8 --fp16` is trtexec's usual way to ask for int8."""
    for pair in (("int8", "fp8"), ("fp16", "bf16")):
        chosen = [name for name in pair if getattr(options, name)]
        if len(chosen) > 1:
            raise SettingsError(f"An engine has one precision. Choose --{pair[0]} or --{pair[1]}.")
        if chosen:
            return chosen[0]
    if options.best:
        warn("--best gives fp16 here. For int8, give --int8 and --data.")
    return "fp16" if options.bits == 16 or options.best else "fp32"
