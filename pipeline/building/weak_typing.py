"""Give a weakly typed network the precisions that a strongly typed one takes from its graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from pipeline.runtime.trt import Backend

# These compute nothing, or have types of their own.
_NEVER_PINNED = frozenset(
    (
        *("SHAPE", "QUANTIZE", "DEQUANTIZE", "ASSERTION"),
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
    a node's layers are those between its output and the tensors that have names. Its constants are pinned too, or
    they would be rounded. So is an activation right after it: TensorRT 8.6 fuses the two, and then has no kernel.
    """
    fp32, wanted = backend.api.DataType.FLOAT, set(kept)
    layers = list(_layers(network))
    constants = {layer.get_output(0).name for layer in layers if layer.type.name == "CONSTANT"}
    fused = [layer for layer in layers if layer.type.name == "ACTIVATION" and layer.get_input(0).name in wanted]
    wanted.update(layer.get_output(0).name for layer in fused)
    for layer in reversed(layers):
        if not any(tensor.name in wanted for tensor in _outputs(layer)):
            continue
        wanted.update(t.name for t in _inputs(layer) if t.name not in named or t.name in constants)
        if layer.type.name not in _NEVER_PINNED:
            _pin(layer, fp32)


def _pin(layer: Any, fp32: Any) -> None:
    if any(tensor.dtype == fp32 for tensor in (*_inputs(layer), *_outputs(layer))):
        layer.precision = fp32
    for index, tensor in enumerate(_outputs(layer)):
        if tensor.dtype == fp32:
            layer.set_output_type(index, fp32)


def allow_precisions(backend: Backend, network: Any, config: Any, fp16: bool, on_dla: bool) -> None:
    """Set the builder's flags. A DLA has no fp32, so there a pinned layer may go either way."""
    flags, layers = backend.api.BuilderFlag, list(_layers(network))
    if fp16 or any(tensor.dtype.name == "HALF" for layer in layers for tensor in _outputs(layer)):
        config.set_flag(flags.FP16)
    if any(layer.type.name in ("QUANTIZE", "DEQUANTIZE") for layer in layers):
        config.set_flag(flags.INT8)
    # The parser sets the precision of quantizers itself. Held to that, TensorRT 8.6 cannot build a ResNet in int8.
    if any(layer.precision_is_set and layer.type.name not in _NEVER_PINNED for layer in layers):
        config.set_flag(flags.PREFER_PRECISION_CONSTRAINTS if on_dla else flags.OBEY_PRECISION_CONSTRAINTS)
