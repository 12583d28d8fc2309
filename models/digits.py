"""A small PyTorch CNN that learns the digits in about a second."""

from collections.abc import Iterator
from typing import Any

import digit_images
import torch
from torch import nn


def build(epochs: int = 12) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    images, labels = map(torch.from_numpy, digit_images.split()[0])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).chunk(24):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images[rows, None]), labels[rows]))
            optimizer.step()
    return model


def samples() -> Iterator[dict[str, Any]]:
    images, labels = digit_images.split()[1]
    yield {"image": images[:, None], "labels": labels}
