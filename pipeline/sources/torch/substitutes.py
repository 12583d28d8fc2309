"""While a model is exported, replace the functions and layers that PyTorch's exporters write badly for TensorRT."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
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


def _all_experts(
    layer: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> Any:
    """Every expert takes every token, and those that the router did not choose get a weight of 0."""

    def project(x: torch.Tensor, name: str) -> Any:
        weights = getattr(layer, name)
        y = x @ (weights if layer.is_transposed else weights.transpose(1, 2))
        return y + getattr(layer, f"{name}_bias").unsqueeze(1) if layer.has_bias else y

    if getattr(layer, "has_gate", True):
        inner = layer._apply_gate(project(hidden_states, "gate_up_proj"))
    else:
        inner = layer.act_fn(project(hidden_states, "up_proj"))
    chosen = top_k_index == torch.arange(len(layer.down_proj))[:, None, None]
    shares = (chosen * top_k_weights).sum(-1, keepdim=True)
    return (project(inner, "down_proj") * shares).sum(0)


@contextlib.contextmanager
def dense_experts(model: torch.nn.Module) -> Iterator[None]:
    """Their own forms sort the tokens by expert, which gives shapes that depend on the data."""
    with contextlib.ExitStack() as afterwards:
        for layer in model.modules():
            is_experts = all(hasattr(layer, name) for name in ("_apply_gate", "down_proj", "is_transposed"))
            if is_experts and not getattr(layer, "has_post_expert_norm", False) and "forward" not in vars(layer):
                layer.forward = functools.partial(_all_experts, layer)
                afterwards.callback(delattr, layer, "forward")
        yield
