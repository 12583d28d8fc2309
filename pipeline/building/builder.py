"""Build a serialized engine from a network."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from pipeline.building import progress, timing_cache, weak_typing
from pipeline.building.options import configure, needs_weak_typing
from pipeline.config.build import Build
from pipeline.console import warn
from pipeline.errors import BadSetting, BuildError, PipelineError
from pipeline.graph import lint
from pipeline.runtime.manifest import Profile, Shape, Tensor
from pipeline.runtime.trt import Backend

_HARMLESS = (
    "has Int64 binding",  # the runtime does bind it as int64
    "Unable to determine GPU memory usage",  # weight streaming, built with no GPU
    # TensorRT 8.6 says these of nearly every model. Validation shows whether the rounding matters.
    "generated with INT64 weights",
    "outside the range of INT32 was clamped",
    "issues when converting weights",
    "If this is not the desired behavior",
    "Check verbose logs for the list of affected weights",
    "weights are affected by this issue",
    "Calibrator won't be used",
    "Tensor DataType is determined at build time",
)


class Builder:
    """A network to fill, and its build. Precision comes from the graph's own types, under weak typing too."""

    def __init__(self, backend: Backend, options: Build | None = None) -> None:
        self.backend = backend
        self._builder = backend.create_builder()
        self.weakly_typed = needs_weak_typing(backend, options)
        self.network = backend.create_network(self._builder, not self.weakly_typed)
        self.is_refittable = bool(options and (options.refit or options.strip_weights))
        self.rewrites: dict[str, int] = {}  # the nodes that were rewritten for this release, counted by pass
        self._fp16 = False

    def allow_fp16(self, kept: Collection[str], named: Collection[str]) -> None:
        """Let a weakly typed network of float32 layers use fp16, but for the nodes whose outputs are in `kept`."""
        self._fp16 = True
        weak_typing.pin_to_fp32(self.backend, self.network, kept, named)

    def _inputs(self) -> list[Any]:
        return [self.network.get_input(index) for index in range(self.network.num_inputs)]

    def shape_inputs(self) -> list[str]:
        """Return the inputs whose values set a shape."""
        return [tensor.name for tensor in self._inputs() if tensor.is_shape_tensor]

    def tensors(self) -> Mapping[str, Tensor]:
        """Describe the inputs and outputs. They come from the network, as an engine cannot be opened with no GPU."""
        outputs = [self.network.get_output(index) for index in range(self.network.num_outputs)]
        described = {}
        for tensor in (*self._inputs(), *outputs):
            dtype = self.backend.dtype_name(tensor.dtype)
            if dtype is None:
                raise PipelineError(f"'{tensor.name}' is {tensor.dtype.name}, which NumPy lacks. Cast it in the model.")
            described[tensor.name] = Tensor(tensor.name, dtype, tuple(tensor.shape))
        return described

    def output_shapes(self, inputs: Mapping[str, Shape]) -> dict[str, list[int]]:
        """Fix the network's input shapes, and return those that TensorRT can then infer. Build the engine first."""
        for tensor in self._inputs():
            tensor.shape = inputs[tensor.name]
        shapes = {t.name: t.shape for t in map(self.network.get_output, range(self.network.num_outputs))}
        self.backend.take_errors()
        return {name: list(dims) for name, dims in shapes.items() if dims.__len__() >= 0}  # or it is marked invalid

    def layer_counts(self) -> dict[str, dict[str, int]]:
        """Count the layers by the type that they give and by kind, before TensorRT fuses them."""
        counts: dict[str, Counter[str]] = {}
        for layer in map(self.network.get_layer, range(self.network.num_layers)):
            if layer.num_outputs and layer.type.name != "CONSTANT" and (output := layer.get_output(0)) is not None:
                dtype = self.backend.dtype_name(output.dtype) or output.dtype.name.lower()
                if self._fp16 and dtype == "float32" and not layer.precision_is_set:
                    dtype = "float16"
                counts.setdefault(dtype, Counter())[layer.type.name.lower()] += 1
        return {dtype: dict(kinds.most_common()) for dtype, kinds in counts.items()}

    def build(self, options: Build, profiles: Sequence[Profile], title: str) -> Any:
        """Return the engine, as a buffer."""
        if options.dla and not all(profile.exact for profile in profiles):
            problem = "a DLA takes only fixed shapes, so all of this engine would run on the GPU."
            raise BadSetting(("build", "dla"), f"{problem} Give each axis one size, as in `dims: {{batch: 1}}`.")
        config = configure(self.backend, self._builder, options)
        if self.weakly_typed:
            weak_typing.allow_precisions(self.backend, self.network, config, self._fp16, bool(options.dla))
        for profile in profiles if self.network.num_inputs else ():
            self._add_profile(config, profile)
        times_layers = self.backend.spec.times_tactics and options.timing_cache is not False
        timings = timing_cache.kept(self.backend, config, options.hardware_compatibility)
        with timings if times_layers else nullcontext(), progress.monitor(self.backend, config, title):
            engine = self._builder.build_serialized_network(self.network, config)
        for message in self.backend.take_warnings():
            if not any(text in message for text in _HARMLESS):
                warn(f"{self.backend}: {message}")
        if engine is None:
            errors = self.backend.take_errors()
            raise BuildError(f"{self.backend} could not build the engine: {lint.explain_build_failure(errors)}")
        return engine

    def _add_profile(self, config: Any, profile: Profile) -> None:
        target = self._builder.create_optimization_profile()
        for name, shapes in profile.shapes.items():
            if name in profile.values:
                values = profile.values[name]
                target.set_shape_input(name, list(values.min), list(values.opt), list(values.max))
            else:
                target.set_shape(name, shapes.min, shapes.opt, shapes.max)
        if config.add_optimization_profile(target) < 0:
            raise PipelineError(f"{self.backend} refuses the range in `dims`: {self.backend.take_errors()}")
