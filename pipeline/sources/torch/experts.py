"""While a model is exported, run the mixture-of-experts layers of Transformers in a form with fixed shapes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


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
