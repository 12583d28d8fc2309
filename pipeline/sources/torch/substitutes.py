"""While a model is exported, replace the functions that PyTorch's exporters write in a form that TensorRT lacks."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._trace import TracerWarning
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _embedding_bag(
    input: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    mode: str = "mean",
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **for_training: object,
) -> torch.Tensor:
    """The exporters write a loop over the bags that fills a sequence. This is a lookup and a masked reduction."""
    rows = functional.embedding(input, weight)
    if max_norm is not None:
        rows = rows * (max_norm / rows.norm(norm_type, -1, keepdim=True)).clamp(max=1)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    counted = torch.ones_like(input, dtype=torch.bool) if padding_idx is None else input != padding_idx % len(weight)
    if input.dim() == 1 and offsets is not None:
        bounds = offsets if include_last_offset else torch.cat([offsets, offsets.new_ones(1) * input.shape[0]])
        place = torch.arange(input.shape[0])
        counted = counted & (place >= bounds[:-1, None]) & (place < bounds[1:, None])
    share = counted.to(rows.dtype)
    count = share.sum(-1, keepdim=True)
    if mode == "max":
        return torch.where(count > 0, torch.where(counted.unsqueeze(-1), rows, -torch.inf).amax(-2), 0)
    total = (share.unsqueeze(-2) @ rows).squeeze(-2)
    return total / count.clamp(min=1) if mode == "mean" else total


_SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {functional.embedding_bag: _embedding_bag}


class Substituting(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__bool__ and torch._C._is_tracing():
            # The tracer's own notice of a branch would name this line, and not the model's.
            warnings.warn("Converting a tensor to a Python boolean", TracerWarning, stacklevel=2)
        return _SUBSTITUTES.get(func, func)(*args, **(kwargs or {}))
