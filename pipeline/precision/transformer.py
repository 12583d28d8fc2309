"""Quantize a transformer: only its matmuls with weights, and with the outliers of their inputs smoothed.

Masks, attention scores and the residual stream hold a few huge values, beside which all others would round to zero.
A matmul's input has some too, in fixed channels. Dividing those, and multiplying the weight's rows, leaves the
product as it is (SmoothQuant: Xiao et al., 2023). Which channels, and how far, is chosen for each input by the error
of its products.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.errors import BadSetting
from pipeline.graph import cpu, edit, opsets
from pipeline.graph.ops import Ops
from pipeline.precision import flops
from pipeline.precision.quantize import LEAST_SCALE
from pipeline.runtime.manifest import Array, Arrays

_TYPES = {"int8": (ir.DataType.INT8, 127.0, 13), "fp8": (ir.DataType.FLOAT8E4M3FN, 448.0, 19)}  # with peak and opset
# Channels above a quantile are turned down. None is turned up, as one that the samples leave quiet may be loud later.
_QUANTILES, _STRENGTHS = (0.9, 0.99, 0.997), (0.5, 0.75, 1)
_ROWS, _COLUMNS = 768, 256  # of an input and of a weight, on which each choice is tried
_MOST_GAIN = 64  # of a channel, so that all stays well within fp16
_LEAST_SHARE = 0.01  # of the largest matmul's FLOPs. A smaller one, such as a head, would gain nothing


def _weight(node: ir.Node) -> Array | None:
    """Return a matmul's weight, as [inputs, outputs]."""
    if node.op_type not in ("MatMul", "Gemm") or node.attributes.get_int("transA"):
        return None
    if (weight := edit.constant(node.inputs[1])) is None or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    return weight.T if node.attributes.get_int("transB", 0) else weight  # type: ignore[no-any-return]


def matmuls(model: ir.Model, costs: Mapping[str, int]) -> list[ir.Node]:
    """Return those to quantize, or none unless the graph has attention and they do most of its work."""
    found = [node for node in model.graph if _weight(node) is not None and edit.constant(node.inputs[0]) is None]
    least = _LEAST_SHARE * max((costs.get(str(node.name), 0) for node in found), default=0)
    found = [node for node in found if costs.get(str(node.name), 0) > least]
    products = (node for node in model.graph if node.op_type in ("MatMul", "Einsum", "Attention"))
    attends = any(all(edit.constant(value) is None for value in node.inputs[:2]) for node in products)
    return found if attends and flops.share(costs, (str(node.name) for node in found)) > 0.5 else []


@dataclass
class _Seen:
    """One input's greatest magnitude in each channel, and an even sample of its rows."""

    peaks: Array | float = 0.0
    rows: Array | None = None
    draws: Array | None = None

    def add(self, array: Array, random: np.random.Generator) -> None:
        rows = array.reshape(-1, array.shape[-1])
        self.peaks, draws = np.maximum(self.peaks, np.abs(rows).max(axis=0, initial=0)), random.random(len(rows))
        if self.rows is not None and self.draws is not None:
            rows, draws = np.concatenate([self.rows, rows]), np.concatenate([self.draws, draws])
        kept = np.argsort(draws)[:_ROWS]
        self.rows, self.draws = rows[kept], draws[kept]


def _measured(model: ir.Model, names: Sequence[str], feeds: Iterable[Arrays]) -> list[_Seen]:
    graph, random = (model := model.clone()).graph, np.random.default_rng(0)
    values = ir.convenience.create_value_mapping(graph)
    graph.outputs.clear()
    graph.outputs.extend(values[name] for name in names)
    run, seen = cpu.Runner(model), [_Seen() for _ in names]
    for feed in feeds:
        for own, array in zip(seen, run(feed).values(), strict=True):
            own.add(array, random)
    return seen


def _scale(peak: Array, precision: str) -> Array:
    """It is rounded now, as it will be with the rest of the graph."""
    return np.asarray(np.maximum(peak / _TYPES[precision][1], LEAST_SCALE).astype(np.float16), np.float32)


def _rounded(array: Array, scale: Array, precision: str) -> Array:
    dtype, peak, _ = _TYPES[precision]
    steps = (array / scale).clip(-peak, peak)
    return np.asarray(
        (np.rint(steps) if precision == "int8" else steps.astype(dtype.numpy())).astype(np.float32) * scale
    )


def _chosen(seen: _Seen, weights: Sequence[Array], precision: str) -> tuple[Array, Array]:
    """Return each channel's gain, and the scale of the input after that."""
    assert seen.rows is not None
    peaks = np.maximum(seen.peaks, np.float32(1e-6))
    some = np.concatenate([weight[:, :: max(1, weight.shape[1] // _COLUMNS)] for weight in weights], axis=1)
    exact, trials = seen.rows.astype(np.float64) @ some, []
    for quantile, strength in ((1, 1), *itertools.product(_QUANTILES, _STRENGTHS)):
        gains = (np.quantile(peaks, quantile) / peaks).clip(1 / _MOST_GAIN, 1) ** strength
        gains = gains.astype(np.float16).astype(np.float32)
        smoothed, scale = some / gains[:, None], _scale((peaks * gains).max(), precision)
        smoothed = _rounded(smoothed, _scale(np.abs(smoothed).max(axis=0), precision), precision).astype(np.float64)
        error = np.linalg.norm(_rounded(seen.rows * gains, scale, precision) @ smoothed - exact)
        trials.append((float(error), gains, scale))
    return min(trials, key=lambda trial: trial[0])[1:]


def _pair(op: Ops, value: ir.Value | Array, scale: Array, precision: str, **axis: int) -> ir.Value:
    shared = op.constant(scale), op.constant(np.zeros(scale.shape, _TYPES[precision][0].numpy()))
    return op.DequantizeLinear(op.QuantizeLinear(value, *shared, **axis), *shared, **axis)


def calibrate(
    source: ir.Model, names: Collection[str], precision: str, feeds: Callable[[], Iterable[Arrays]]
) -> ir.Model:
    """Return a copy with Q/DQ nodes before the named matmuls. It is float32 otherwise."""
    opset = _TYPES[precision][2]
    model = opsets.raised(source, opset) if source.opset_imports.get("", 1) < opset else source.clone()
    if model.opset_imports.get("", 1) < opset:
        raise BadSetting(("precision",), f"{precision} needs opset {opset}. Export the model with that `opset`.")
    readers: dict[ir.Value, list[ir.Node]] = {}
    for node in (node for node in model.graph if node.name in names):
        readers.setdefault(cast(ir.Value, node.inputs[0]), []).append(node)
    every = _measured(model, [str(value.name) for value in readers], feeds()) if readers else []
    for (value, nodes), seen in zip(readers.items(), every, strict=True):
        weights = [cast(Array, _weight(node)) for node in nodes]
        (gains, scale), op = _chosen(seen, weights, precision), Ops()
        quantized = _pair(op, value if (gains == 1).all() else op.Mul(value, gains), scale, precision)
        op.insert_before(nodes[0], f"{nodes[0].name}/input")
        for node, weight in zip(nodes, weights, strict=True):
            smoothed, op, is_turned = weight / gains[:, None], Ops(), node.attributes.get_int("transB", 0)
            scales, stored = _scale(np.abs(smoothed).max(axis=0), precision), smoothed.T if is_turned else smoothed
            node.replace_input_with(0, quantized)
            node.replace_input_with(
                1, _pair(op, np.ascontiguousarray(stored), scales, precision, axis=int(not is_turned))
            )
            op.insert_before(node, f"{node.name}/weight")
    passes.RemoveUnusedNodesPass()(model)
    edit.infer_types(model)
    return model
