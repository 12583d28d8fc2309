"""Compile a module with Torch-TensorRT, and save the program."""

from __future__ import annotations

import operator
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, cast

import torch

from pipeline.console import say
from pipeline.data import batches, store
from pipeline.errors import BadSetting
from pipeline.paths.base import BuildInputs
from pipeline.paths.build_spec import BuildSpec
from pipeline.results import BuildResult
from pipeline.runtime import torch_runner, trt
from pipeline.runtime.manifest import Arrays, Range
from pipeline.sources.torch import exporting
from pipeline.sources.torch.calling import Flat, inference
from pipeline.sources.torch.source import TorchSnapshot
from pipeline.user import code

FILE = "model.pt2"
_FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_ADVICE = "Narrow the model's `dims`, or use `path: onnx`."
_NAMED = 8


class _InPrecision(torch.nn.Module):
    """The model with its weights and floats in one type, between float32 inputs and outputs."""

    def __init__(self, flat: Flat, floats: torch.dtype) -> None:
        super().__init__()
        self.flat, self._floats = flat.to(floats), floats

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.flat.named(*(_cast(tensor, self._floats) for tensor in tensors)).values()
        return tuple(_cast(tensor, torch.float32) for tensor in outputs)


def _cast(tensor: torch.Tensor, floats: torch.dtype) -> torch.Tensor:
    """With dynamic shapes, Torch-TensorRT cannot cast a segment's input straight to its output. So multiply first."""
    return (tensor * 1).to(floats) if tensor.is_floating_point() and tensor.dtype != floats else tensor


def build(spec: BuildSpec, earlier: BuildInputs, folder: Path) -> BuildResult:
    flat, example = cast(TorchSnapshot, earlier.model()).flat, store.load_arrays(earlier.saved / store.EXAMPLE)
    library, options = torch_runner.library(), spec.settings.build
    inputs = tuple(map(torch_runner.narrowed, spec.interface.inputs))
    outputs = tuple(map(torch_runner.narrowed, spec.interface.outputs))
    (profile,) = spec.whole_range()
    ranges = [
        library.Input(min_shape=bounds.min, opt_shape=bounds.opt, max_shape=bounds.max, dtype=getattr(torch, t.dtype))
        if (bounds := profile.shapes[t.name]).min != bounds.max
        else library.Input(shape=bounds.opt, dtype=getattr(torch, t.dtype))
        for t in inputs
    ]
    stated = {
        "workspace_size": options.workspace,
        "optimization_level": options.optimization_level,
        "max_aux_streams": options.aux_streams,
    }
    say(f"{spec.title} with Torch-TensorRT.")
    with (
        code.blaming("Torch-TensorRT", _ADVICE),
        exporting.quiet(),
        inference(),
        tempfile.TemporaryDirectory() as temp,
    ):
        compiled = library.dynamo.compile(
            _export(spec, flat, example),
            arg_inputs=ranges,
            min_block_size=1,  # its default leaves small models in PyTorch altogether
            pass_through_build_failures=True,
            truncate_double=True,
            disable_tf32=not options.tf32,
            sparse_weights=options.sparsity,
            timing_cache_path=str(Path(temp, "timings")),
            **{name: value for name, value in stated.items() if value is not None},
        )
        engines, fallbacks = _partition(compiled)
        listed = ", ".join(list(fallbacks)[:_NAMED]) + (", …" if len(fallbacks) > _NAMED else "")
        if not engines:
            raise BadSetting(("path",), f"TensorRT takes no part of this model ({listed}). Use `path: onnx`.")
        if fallbacks and spec.settings.require_full:
            problem = f"these operators fall back to PyTorch: {listed}. Rewrite them, or remove this."
            raise BadSetting(("require_full",), problem)
        library.save(compiled, str(folder / FILE), retrace=False)
    backend = trt.load(spec.settings.backend)
    toolchain = {trt.MODULES[backend.name]: backend.version, **torch_runner.versions()}
    spec.describe(folder, FILE, toolchain, [profile], (inputs, outputs))
    warnings = [f"These operators fall back to PyTorch: {listed}."] if fallbacks else []
    return BuildResult(tensorrt_segments=engines, fallback_operators=fallbacks, warnings=warnings)


def _export(spec: BuildSpec, flat: Flat, example: Arrays) -> torch.export.ExportedProgram:
    """Trace at the tuned shape. A dynamic axis of size 1 would be taken for a constant, so it is made larger."""
    varying = {axis: sizes for axis, sizes in spec.ranges.items() if sizes.min < sizes.max}
    point = {axis: sizes.nearest(max(sizes.opt[-1], 2)) for axis, sizes in spec.ranges.items()}
    feed = batches.resize(example, spec.interface, point)
    tensors = tuple(t.float().cuda() if t.is_floating_point() else t.cuda() for t in flat.tensors(feed))
    module = _InPrecision(flat, _FLOATS[spec.precision]).cuda()

    def export(dims: dict[str, Any]) -> torch.export.ExportedProgram:
        shapes = tuple({i: dims[a] for i, a in enumerate(t.shape) if a in dims} for t in spec.interface.inputs)
        return torch.export.export(module, tensors, dynamic_shapes=(shapes,) if dims else None, strict=False)

    try:
        return export({axis: _dim(f"axis_{number}", sizes) for number, (axis, sizes) in enumerate(varying.items())})
    except torch._dynamo.exc.UserError:  # the model has conditions on a size that PyTorch cannot prove for the range
        return export({axis: torch.export.Dim.DYNAMIC(min=s.min, max=s.max) for axis, s in varying.items()})


def _dim(name: str, sizes: Range) -> Any:
    steps = torch.export.Dim(name, min=sizes.min // sizes.step, max=sizes.max // sizes.step)
    return steps if sizes.step == 1 else sizes.step * steps + sizes.min % sizes.step


def _partition(compiled: torch.fx.GraphModule) -> tuple[int, dict[str, int]]:
    """Return the number of TensorRT engines, and how often each operator runs outside them."""
    engines = sum(type(module).__name__.endswith("TorchTensorRTModule") for module in compiled.modules())
    graphs = (module.graph for module in compiled.modules() if isinstance(module, torch.fx.GraphModule))
    calls = (node.target for graph in graphs for node in graph.nodes if node.op == "call_function")
    return engines, dict(Counter(str(target) for target in calls if target is not operator.getitem))
