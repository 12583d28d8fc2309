"""Give a weakly typed network the precisions that a strongly typed one takes from its graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from pipeline.runtime.trt import Backend

# These compute nothing, or have types of their own.
_NEVER_PINNED = frozenset(
    (
        *("CONSTANT", "SHAPE", "QUANTIZE", "DEQUANTIZE", "ASSERTION"),
        *(
            "CONDITION",
            "CONDITIONAL_INPUT",
            "CONDITIONAL_OUTPUT",
            "ITERATOR",
            "LOOP_OUTPUT",
            "RECURRENCE",
            "TRIP_LIMIT",
        ),
    )
)


def _layers(network: Any) -> Iterator[Any]:
    return map(network.get_layer, range(network.num_layers))


def _outputs(layer: Any) -> list[Any]:
    return [tensor for tensor in map(layer.get_output, range(layer.num_outputs)) if tensor is not None]


def _inputs(layer: Any) -> list[Any]:
    return [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]


def pin_to_fp32(backend: Backend, network: Any, kept: Collection[str], named: Collection[str]) -> None:
    """Keep in fp32 all layers of the nodes whose outputs are in `kept`. `named` holds every tensor of the graph.

    The parser makes several layers of one node, and names only the last one's output after the graph's tensor. So
    a node's layers are those between its output and the tensors that have names.
    """
    fp32, wanted = backend.api.DataType.FLOAT, set(kept)
    for layer in reversed(list(_layers(network))):
        if not any(tensor.name in wanted for tensor in _outputs(layer)):
            continue
        wanted.update(tensor.name for tensor in _inputs(layer) if tensor.name not in named)
        if layer.type.name in _NEVER_PINNED:
            continue
        floats = [index for index, tensor in enumerate(_outputs(layer)) if tensor.dtype == fp32]
        if floats:
            layer.precision = fp32
        for index in floats:
            layer.set_output_type(index, fp32)


def allow_precisions(backend: Backend, network: Any, config: Any, fp16: bool, on_dla: bool) -> None:
    """Set the builder's flags. A DLA has no fp32, so there a pinned layer may go either way."""
    flags, layers = backend.api.BuilderFlag, list(_layers(network))
    if fp16 or any(tensor.dtype.name == "HALF" for layer in layers for tensor in _outputs(layer)):
        config.set_flag(flags.FP16)
    if any(layer.type.name in ("QUANTIZE", "DEQUANTIZE") for layer in layers):
        config.set_flag(flags.INT8)
    if any(layer.precision_is_set for layer in layers):
        config.set_flag(flags.PREFER_PRECISION_CONSTRAINTS if on_dla else flags.OBEY_PRECISION_CONSTRAINTS)
