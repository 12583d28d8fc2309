"""While a model is exported, replace the functions and layers that PyTorch's exporters write badly for TensorRT."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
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


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *more: Any, **named: Any) -> Any:
    """PyTorch gives zeros for a query that may see no key, as under left padding. The exporters give a mean."""
    result = functional.scaled_dot_product_attention(query, key, value, attn_mask, *more, **named)
    if attn_mask is None or attn_mask.dtype != torch.bool:
        return result
    return result * attn_mask.to(result.dtype).amax(-1, keepdim=True)


def _adaptive_mean(usual: Callable[..., Any], axes: int, input: torch.Tensor, output_size: Any) -> Any:
    """The exporters fix the window from one example. Over a dynamic axis, this is a matmul with each window's mask."""
    wanted = output_size if isinstance(output_size, tuple | list) else [output_size] * axes
    is_fixed = all(type(size) is int for size in input.shape[-axes:])
    if is_fixed or torch._C._is_tracing() or all(type(size) is int and size == 1 for size in wanted):
        return usual(input, output_size)
    for axis, count in zip(range(-axes, 0), wanted, strict=True):
        if count is not None:
            size, window = input.shape[axis], torch.arange(count)
            place = torch.arange(size)[:, None]
            inside = (((place + 1) * count > window * size) & (place * count < (window + 1) * size)).to(input.dtype)
            input = (input.movedim(axis, -1) @ (inside / inside.sum(0))).movedim(-1, axis)
    return input


def _index_add(input: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, alpha: float = 1) -> Any:
    """TorchScript's export of this keeps only one of the rows that have the same index."""
    places = index.long().reshape([-1 if axis == dim % input.dim() else 1 for axis in range(input.dim())])
    return input.scatter_add(dim, places.expand_as(source), source if alpha == 1 else source * alpha)


def _set_item(input: torch.Tensor, index: Any, value: Any) -> None:
    """The exporters write `x[mask] = 0` with a NonZero, whose shape depends on the data."""
    if torch.is_tensor(index) and index.dtype == torch.bool and isinstance(value, int | float):
        input.masked_fill_(index[(..., *[None] * (input.dim() - index.dim()))], value)
    else:
        input[index] = value


def _eye(n: Any, m: Any = None, *, dtype: torch.dtype | None = None, device: Any = None, **_: object) -> torch.Tensor:
    """TorchScript writes an EyeLike, which TensorRT takes only at a fixed size."""
    rows, columns = (torch.arange(size, device=device) for size in (n, n if m is None else m))
    return (rows[:, None] == columns).to(dtype or torch.get_default_dtype())


def _padded(data: Any, batch_sizes: Any, batch_first: bool, padding_value: float, total_length: Any) -> Any:
    """TorchScript's export of this pads with zeros, whatever the value."""
    padded, lengths = torch._pad_packed_sequence(data, batch_sizes, batch_first, 0.0, total_length)
    if not padding_value:
        return padded, lengths
    is_padding = torch.arange(padded.shape[int(batch_first)])[None] >= lengths.int().long()[:, None]
    is_padding = is_padding if batch_first else is_padding.transpose(0, 1)
    return padded.masked_fill(is_padding[(..., *[None] * (padded.dim() - 2))], padding_value), lengths


def _recurrent(usual: Callable[..., Any], data: torch.Tensor, second: Any, *more: Any) -> Any:
    """TorchScript exports a layer over packed sequences only if its output is padded again, and used."""
    output, *states = usual(data, second, *more)
    if isinstance(more[1], bool):  # it is not packed
        return output, *states
    zero = torch._pad_packed_sequence(output, second, False, 0.0, -1)[0][0, 0, 0] * 0
    return output, *(state + zero for state in states)


_Table = dict[Callable[..., Any], Callable[..., Any]]
_POOLS = functional.adaptive_avg_pool1d, functional.adaptive_avg_pool2d, functional.adaptive_avg_pool3d
_SUBSTITUTES: _Table = {
    functional.embedding_bag: _embedding_bag,
    torch.Tensor.__setitem__: _set_item,
    functional.scaled_dot_product_attention: _attention,
    **{pool: functools.partial(_adaptive_mean, pool, axes) for axes, pool in enumerate(_POOLS, 1)},
}
_FOR_TORCHSCRIPT: _Table = {
    **_SUBSTITUTES,
    torch.eye: _eye,
    torch.index_add: _index_add,
    torch.Tensor.index_add: _index_add,
    torch.Tensor.index_add_: lambda input, *more, **named: input.copy_(_index_add(input, *more, **named)),
    torch._pad_packed_sequence: _padded,
    **{rnn: functools.partial(_recurrent, rnn) for rnn in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
}


class Substituting(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        table = _FOR_TORCHSCRIPT if torch._C._is_tracing() else _SUBSTITUTES
        return table.get(func, func)(*args, **(kwargs or {}))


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
