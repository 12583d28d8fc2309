"""The other ways to run a model, each at its best settings."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from polygraphy.backend.trt import TrtRunner, engine_from_bytes

from pipeline.runtime import trt
from pipeline.runtime.manifest import Arrays


def on_gpu(feed: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array).cuda() for name, array in feed.items()}


class RawGraph:
    """TensorRT's own API and a hand-captured CUDA graph, with no copies and no checks."""

    def __init__(self, backend: trt.Backend, serialized: Any, profile: int, feed: Arrays, output: str) -> None:
        self._runtime = backend.api.Runtime(backend.logger)
        self._engine = self._runtime.deserialize_cuda_engine(serialized)
        self._context = context = self._engine.create_execution_context()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        context.set_optimization_profile_async(profile, stream.cuda_stream)
        self.inputs = on_gpu(feed)
        for name, tensor in self.inputs.items():
            context.set_input_shape(name, tuple(tensor.shape))
        self.output = torch.zeros(tuple(context.get_tensor_shape(output)), device="cuda")
        for name, tensor in {**self.inputs, output: self.output}.items():
            context.set_tensor_address(name, tensor.data_ptr())
        torch.cuda.synchronize()
        context.execute_async_v3(stream.cuda_stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            context.execute_async_v3(stream.cuda_stream)
        self.output.zero_()

    def __call__(self, _: int = 0) -> torch.Tensor:
        self._graph.replay()
        return self.output


def polygraphy(serialized: bytes, profile: int) -> Callable[[Arrays], Any]:
    """Polygraphy's runner on an exact profile, with its input checks off. It returns views of its own buffers."""
    runner = TrtRunner(engine_from_bytes(serialized), optimization_profile=profile)
    runner.activate()
    return lambda feed: runner.infer(feed, check_inputs=False)


def torch_compile(model: torch.nn.Module, feed: Arrays, channels_last: bool) -> Callable[[int], Any]:
    """Inductor with CUDA graphs, freezing and cuDNN's autotuner, on inputs that have its dtype and format already."""
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if channels_last else torch.contiguous_format
    half: Any = copy.deepcopy(model).half().cuda()
    half = half.to(memory_format=layout)
    inputs = {k: t.half().contiguous(memory_format=layout) if t.ndim == 4 else t for k, t in on_gpu(feed).items()}
    # As a global setting: freezing is decided partly outside the options of one compilation.
    from torch._inductor import config

    config.freezing = True
    options: Any = {"triton.cudagraphs": True, "layout_optimization": channels_last}  # the first is reduce-overhead
    compiled = torch.compile(lambda **named: half(**named)[0], options=options, dynamic=False)

    def call(_: int = 0) -> Any:
        with torch.no_grad():
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
            return compiled(**inputs)

    for index in range(4):
        call(index)
    return call
