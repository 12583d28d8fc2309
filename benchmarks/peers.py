"""The other ways to run a model, each at its best settings."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from polygraphy.backend.trt import TrtRunner, engine_from_bytes

from pipeline.runtime.manifest import Arrays


def on_gpu(feed: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array).cuda() for name, array in feed.items()}


def polygraphy(serialized: bytes, profile: int) -> Callable[[Arrays], Any]:
    """Polygraphy's runner on an exact profile, with its input checks off. It returns views of its own buffers."""
    runner = TrtRunner(engine_from_bytes(serialized), optimization_profile=profile)
    runner.activate()
    return lambda feed: runner.infer(feed, check_inputs=False)


def torch_compile(model: torch.nn.Module, feed: Arrays, max_autotune: bool) -> Callable[[int], Any]:
    """Inductor with CUDA graphs, freezing and cuDNN's autotuner, on inputs that are fp16 and channels-last already."""
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last
    half: Any = copy.deepcopy(model).half().cuda()
    half = half.to(memory_format=layout)
    inputs = {k: t.half().contiguous(memory_format=layout) if t.ndim == 4 else t for k, t in on_gpu(feed).items()}
    # As a global setting: freezing is decided partly outside the options of one compilation.
    from torch._inductor import config

    config.freezing = True
    mode = "max-autotune" if max_autotune else "reduce-overhead"
    compiled = torch.compile(lambda **named: half(**named)[0], mode=mode, dynamic=False)

    def call(_: int = 0) -> Any:
        with torch.no_grad():
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
            return compiled(**inputs)

    for index in range(4):
        call(index)
    return call
