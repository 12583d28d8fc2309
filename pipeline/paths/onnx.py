"""The main path: TensorRT parses an ONNX graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.config.engine import Build
from pipeline.data import ranges as sizes
from pipeline.data.interface import Interface
from pipeline.data.ranges import Ranges
from pipeline.engine import parser
from pipeline.engine.builder import Builder
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Profile, Tensor
from pipeline.runtime.trt import Backend


@dataclass(frozen=True)
class Built:
    engine: Any  # a buffer
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    profiles: tuple[Profile, ...]


def build(graph: Path, interface: Interface, ranges: Ranges, backend: Backend, options: Build, title: str) -> Built:
    builder = Builder(backend)
    holds_weights = parser.parse(backend, builder.network, graph)
    values = {}
    for name in builder.shape_inputs():
        if name not in interface.values:
            problem = f"the values of '{name}' set a shape, so it must be an int32 or int64 input of one fixed length."
            raise BadSetting(("inputs", name), f"{problem} Give its shape here.")
        values[name] = interface.values[name]
    profiles = sizes.profiles(interface, ranges, values)
    parsed = builder.tensors()

    def typed(tensor: Tensor) -> Tensor:
        dtype = parsed[tensor.name].dtype
        return replace(tensor, dtype=dtype, source_dtype=None if dtype == tensor.dtype else tensor.dtype)

    def shaped(tensor: Tensor) -> Tensor:
        names = dict(enumerate(tensor.shape))
        shape = (names.get(i, n) if n == -1 else n for i, n in enumerate(parsed[tensor.name].shape))
        return replace(tensor, shape=tuple(shape))

    inputs, outputs = tuple(map(typed, interface.inputs)), tuple(shaped(typed(t)) for t in interface.outputs)
    engine = builder.build(options, profiles, title)
    del holds_weights
    return Built(engine, inputs, outputs, profiles)
