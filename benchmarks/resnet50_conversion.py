"""torchvision's ResNet-50 to an fp16 engine for batches of 1 to 32: by a hand-written script, or by `optimize`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision


def build() -> torch.nn.Module:
    torch.manual_seed(0)
    model: torch.nn.Module = torchvision.models.resnet50().eval()
    return model


def samples() -> Iterator[dict[str, torch.Tensor]]:
    yield {"x": torch.randn(32, 3, 224, 224, generator=torch.Generator().manual_seed(0))}


def script() -> None:
    """`half()`, export, build, and where there is a GPU one check against PyTorch."""
    trt: Any = __import__("tensorrt_rtx")
    model, x = build().half(), next(samples())["x"][:2].half()
    torch.onnx.export(model, (x,), "net.onnx", dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), output_names=["y"])
    builder = trt.Builder(logger := trt.Logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    assert parser.parse_from_file("net.onnx")
    profile = builder.create_optimization_profile()
    profile.set_shape("x", (1, 3, 224, 224), (1, 3, 224, 224), (32, 3, 224, 224))
    config.add_optimization_profile(profile)
    Path("net.engine").write_bytes(serialized := builder.build_serialized_network(network, config))
    if torch.cuda.is_available():
        engine = (runtime := trt.Runtime(logger)).deserialize_cuda_engine(serialized)
        context, x = engine.create_execution_context(), x.cuda()
        want = model.cuda()(x)
        context.set_input_shape("x", x.shape)
        context.set_tensor_address("x", x.data_ptr())
        context.set_tensor_address("y", (got := torch.empty_like(want)).data_ptr())
        context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        assert (got - want).float().norm() < 0.02 * want.float().norm()
        del context, engine, runtime


def optimize() -> None:
    import pipeline

    assert pipeline.optimize(build(), samples(), precision="fp16", output_dir="net").status != "failed"


if __name__ == "__main__":
    {"script": script, "optimize": optimize}[sys.argv[1]]()
