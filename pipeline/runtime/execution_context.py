"""One execution context, with its buffers and the CUDA graph of its current shape."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.errors import EngineError
from pipeline.runtime import cuda
from pipeline.runtime.loaded_engine import LoadedEngine
from pipeline.runtime.manifest import Shape
from pipeline.runtime.signature import Call

_ALIGNMENT = 256
_CAPTURE_RETRIES = 2


@dataclass
class Binding:
    """Where the engine reads or writes one tensor."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape = ()
    size: int = 0
    address: int = 0
    memory: cuda.DeviceMemory | cuda.PinnedMemory | None = None

    def reshape(self, shape: Shape) -> None:
        self.shape, self.size = shape, math.prod(shape) * self.dtype.itemsize

    def reserve(self, loaded: LoadedEngine, size: int) -> None:
        """Make room. Memory only grows, so a context that has seen its largest shape allocates no more."""
        if self.memory is None or self.memory.size < size:
            loaded.stream.synchronize()
            kind = cuda.PinnedMemory if loaded.on_host(self.name) else cuda.DeviceMemory
            self.memory = kind(loaded.device, size)
            self.address = self.memory.address


class ExecutionContext:
    """TensorRT leaves a graph undefined once its context changes shape, so a context holds one graph at a time."""

    def __init__(self, loaded: LoadedEngine, profile: int, capture_after: int) -> None:
        self._loaded = loaded
        self.trt_context = loaded.create_context(profile)
        self._allocators: dict[str, Any] = {}
        self._runs = 0
        self.capture_after = capture_after
        self.graph: cuda.Graph | None = None
        self.call: Call | None = None
        self.inputs = [Binding(tensor.name, np.dtype(tensor.dtype)) for tensor in loaded.manifest.inputs]
        self.outputs = [Binding(tensor.name, np.dtype(tensor.dtype)) for tensor in loaded.manifest.outputs]
        self._shape_inputs = tuple(loaded.manifest.profiles[profile].values)
        # The inputs that each run must copy in. Those that set a shape are written by `bind`.
        self.uploads = [binding for binding in self.inputs if not loaded.on_host(binding.name)]

    def bind(self, call: Call) -> None:
        """Set the context to a shape, and bind every tensor by name."""
        self.call, self.graph, self._runs = None, None, 0
        loaded, context = self._loaded, self.trt_context
        values = dict(zip(self._shape_inputs, call.values, strict=True))
        for binding, shape in zip(self.inputs, call.shapes, strict=True):
            if not context.set_input_shape(binding.name, shape):
                raise loaded.failure(f"refuses shape {list(shape)} for '{binding.name}'")
            self._place(binding, shape)
            if isinstance(binding.memory, cuda.PinnedMemory):
                loaded.stream.synchronize()
                binding.memory.view(shape, binding.dtype).flat[:] = values[binding.name]
        for binding in self.outputs:
            dims = context.get_tensor_shape(binding.name)
            if dims.__len__() < 0:  # TensorRT's mark of an invalid shape, on which len() would raise
                raise loaded.failure(f"cannot run with input shapes {[list(shape) for shape in call.shapes]}")
            if -1 in tuple(dims):
                self._allocate_on_demand(binding)
            else:
                self._place(binding, tuple(dims))
        self.call = call

    def run(self) -> None:
        """Queue the engine on the engine's stream. Afterwards the outputs' shapes are known."""
        if self.graph:
            self.graph.launch(self._loaded.stream.address)
            return
        self._enqueue()
        self._runs += 1
        if self._runs >= self.capture_after and self._loaded.graphs:
            self._capture()

    def _place(self, binding: Binding, shape: Shape) -> None:
        binding.reshape(shape)
        binding.reserve(self._loaded, binding.size)
        self.trt_context.set_tensor_address(binding.name, binding.address)

    def _enqueue(self) -> None:
        if not self.trt_context.execute_async_v3(self._loaded.stream.address):
            raise self._loaded.failure("failed to run")

    def _capture(self) -> None:
        loaded = self._loaded
        loaded.stream.synchronize()
        if self._allocators:
            loaded.stop_capturing("the size of an output depends on the data.")
        elif not loaded.backend.can_capture(self.trt_context, loaded.stream.address):
            loaded.stop_capturing("TensorRT says that it cannot be captured.")
        else:
            try:
                self.graph = cuda.Graph(loaded.device, loaded.stream, self._enqueue)
            except EngineError as error:
                # Another thread that waits for the whole device spoils a capture, so it is tried again.
                if self._runs >= self.capture_after + _CAPTURE_RETRIES:
                    loaded.stop_capturing(str(error))

    def _allocate_on_demand(self, binding: Binding) -> None:
        """Let TensorRT ask for the memory of an output whose size depends on the data."""
        loaded = self._loaded

        class Allocator(loaded.backend.api.IOutputAllocator):  # type: ignore[misc,name-defined]
            def reallocate_output(self, name: str, memory: int, size: int, alignment: int, *stream: int) -> int:
                binding.reserve(loaded, max(size, _ALIGNMENT))
                return binding.address

            reallocate_output_async = reallocate_output

            def notify_shape(self, name: str, shape: Any) -> None:
                binding.reshape(tuple(shape))

        if binding.name not in self._allocators:
            self._allocators[binding.name] = Allocator()
            self.trt_context.set_output_allocator(binding.name, self._allocators[binding.name])
