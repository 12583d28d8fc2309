"""Build a serialized engine from a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.config.engine import Build
from pipeline.console import warn
from pipeline.engine import progress
from pipeline.errors import PipelineError
from pipeline.runtime.manifest import Profile, Tensor
from pipeline.runtime.trt import Backend

# Said of every graph with an int64 input, which the runtime does bind as int64.
_HARMLESS = ("has Int64 binding",)


class Builder:
    """A strongly typed network to fill, and its build. Precision comes from the graph's own types."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._builder = backend.create_builder()
        self.network = backend.create_network(self._builder)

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

    def build(self, options: Build, profiles: Sequence[Profile], title: str) -> Any:
        """Return the engine, as a buffer."""
        config = self._configure(options)
        for profile in profiles:
            self._add_profile(config, profile)
        with progress.monitor(self.backend, title) as monitor:
            config.progress_monitor = monitor
            engine = self._builder.build_serialized_network(self.network, config)
        for message in self.backend.take_warnings():
            if not any(text in message for text in _HARMLESS):
                warn(f"{self.backend}: {message}")
        if engine is None:
            raise PipelineError(f"{self.backend} could not build the engine: {self.backend.take_errors()}")
        return engine

    def _configure(self, options: Build) -> Any:
        api, config = self.backend.api, self._builder.create_builder_config()
        if options.workspace is not None:
            config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, options.workspace)
        if options.optimization_level is not None:
            config.builder_optimization_level = options.optimization_level
        if options.aux_streams is not None:
            config.max_aux_streams = options.aux_streams
        if not options.tf32:
            config.clear_flag(api.BuilderFlag.TF32)
        return config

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
