"""Small modules for the kinds of model that no library of architectures has."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.LSTM] | type[nn.GRU], layers: int) -> None:
        super().__init__()
        self.rnn, self.head = kind(32, 64, layers, batch_first=True, bidirectional=True), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.rnn(x)[0])


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)

    def forward(self, x: Tensor, pad: Tensor) -> Any:
        return self.net(x, src_key_padding_mask=pad)


class LogMel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mel = importlib.import_module("torchaudio").transforms.MelSpectrogram(n_mels=40)
        self.conv = nn.Conv1d(40, 16, 3)

    def forward(self, wave: Tensor) -> Any:
        return self.conv(torch.log(self.mel(wave) + 1e-6))


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bag, self.low, self.top = nn.EmbeddingBag(1000, 16), nn.Linear(13, 16), nn.Linear(32, 1)

    def forward(self, dense: Tensor, ids: Tensor) -> Any:
        return torch.sigmoid(self.top(torch.cat([self.bag(ids), self.low(dense).relu()], 1)))


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1), nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()
    )


class UNet3D(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.a, self.b, self.up, self.c = _block(1, 8), _block(8, 16), nn.ConvTranspose3d(16, 8, 2, 2), _block(16, 3)

    def forward(self, x: Tensor) -> Any:
        a = self.a(x)
        return self.c(torch.cat([a, self.up(self.b(functional.max_pool3d(a, 2)))], 1))


class GraphNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.message, self.out = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x: Tensor, edges: Tensor) -> Any:
        return self.out(x.index_add(0, edges[1], self.message(x)[edges[0]]).relu())


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        first = nn.Conv2d(3, 32, 3, padding=1, padding_mode="reflect")
        self.net = nn.Sequential(first, nn.PReLU(32), nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x: Tensor) -> Any:
        return self.net(x) + functional.interpolate(x, scale_factor=2, mode="bicubic")


class Deformable(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.offset, self.conv = nn.Conv2d(8, 18, 3, padding=1), torchvision.ops.DeformConv2d(8, 8, 3, padding=1)

    def forward(self, x: Tensor) -> Any:
        return self.conv(x, self.offset(x))


class Pyramid(nn.Module):
    def forward(self, x: Tensor) -> Any:
        pooled = [functional.adaptive_avg_pool2d(x, n) for n in (1, 2, 3, 6)]
        return torch.cat([x, *(functional.interpolate(p, x.shape[2:], mode="bilinear") for p in pooled)], 1)
