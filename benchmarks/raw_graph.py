"""TensorRT's own API and a hand-captured CUDA graph, with no copies and no checks. It needs no PyTorch."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.runtime import DeviceArray, cuda, device_arrays, trt
from pipeline.runtime.manifest import Arrays


class RawGraph:
    """Its output is finished only once the device has been waited for."""

    def __init__(self, backend: trt.Backend, serialized: Any, profile: int, feed: Arrays, output: str) -> None:
        (device := cuda.Device(0)).adopt_thread()
        self._runtime = backend.api.Runtime(backend.logger)
        self._engine = engine = self._runtime.deserialize_cuda_engine(serialized)
        self._context = context = engine.create_execution_context()
        self._stream = stream = cuda.Stream(device)
        backend.select_profile(context, profile, stream.address)
        types = {name: np.dtype(backend.dtype_name(engine.get_tensor_dtype(name))) for name in (*feed, output)}
        self._inputs = {name: device_arrays.from_host(a.astype(types[name]), device) for name, a in feed.items()}
        for name, array in feed.items():
            context.set_input_shape(name, array.shape)
        self.output = DeviceArray(device, tuple(context.get_tensor_shape(output)), types[output])
        for name, tensor in {**self._inputs, output: self.output}.items():
            context.set_tensor_address(name, tensor.address)
        context.execute_async_v3(stream.address)
        self._graph = cuda.Graph(device, stream, lambda: context.execute_async_v3(stream.address))
        cuda.fill_with_zeros(self.output.address, self.output.memory.size, stream.address)

    def __call__(self, _: int = 0) -> DeviceArray:
        self._graph.launch(self._stream.address)
        return self.output
