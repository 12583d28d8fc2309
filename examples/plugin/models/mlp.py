"""A small network whose activation is exported as a custom operator, for the plugin in squared_relu.cu."""

from collections.abc import Iterator

import torch


class SquaredRelu(torch.nn.Module):
    scale = 0.5

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.onnx.is_in_onnx_export():
            return torch.onnx.ops.symbolic(
                "example::SquaredRelu", [x], {"scale": self.scale}, dtype=x.dtype, shape=x.shape, version=1
            )
        return self.scale * x.relu().square()  # the reference that the engine is checked against


def build() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 256), SquaredRelu(), torch.nn.Linear(256, 16))


def samples() -> Iterator[torch.Tensor]:
    yield torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
