"""From a filled network to a plain TensorRT engine in a folder. The ONNX and the network path both end here."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.building.builder import Builder
from pipeline.config.build import Build
from pipeline.data import ranges as sizes
from pipeline.data.interface import Interface
from pipeline.data.ranges import Ranges
from pipeline.errors import BadSetting
from pipeline.paths.build_spec import BuildSpec
from pipeline.results import ParsedShapes
from pipeline.runtime import plugins, trt
from pipeline.runtime.manifest import Profile, Tensor

FILE = "model.engine"
_FEW_PROFILES = 2


@dataclass(frozen=True)
class Built:
    engine: Any  # a buffer
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    profiles: tuple[Profile, ...]
    network: dict[str, dict[str, int]] = field(default_factory=dict)
    parsed_shapes: list[ParsedShapes] = field(default_factory=list)


def start(spec: BuildSpec) -> trt.Backend:
    """Return the backend, with the engine's plugins loaded."""
    backend = trt.load(spec.settings.backend)
    for file in spec.settings.plugins:
        plugins.load(backend, Path(file))
    return backend


def finish(builder: Builder, interface: Interface, ranges: Ranges, options: Build, title: str) -> Built:
    values = {}
    for name in builder.shape_inputs():
        if name not in interface.values:
            problem = f"the values of '{name}' set a shape, so it must be an int32 or int64 input of one fixed length."
            raise BadSetting(("inputs", name), f"{problem} Give its shape here.")
        values[name] = interface.values[name]
    profiles = sizes.profiles(interface, ranges, values, sizes.stated_profiles(interface, ranges, options.profiles))
    is_too_many = len(profiles) > _FEW_PROFILES and not builder.backend.spec.takes_many_profiles(
        builder.backend.version
    )
    if is_too_many and interface.task and not options.profiles:
        profiles = profiles[-1:]
    parsed = builder.tensors()

    def typed(tensor: Tensor) -> Tensor:
        dtype = parsed[tensor.name].dtype
        return replace(tensor, dtype=dtype, source_dtype=None if dtype == tensor.dtype else tensor.dtype)

    def shaped(tensor: Tensor) -> Tensor:
        names = dict(enumerate(tensor.shape))
        shape = (names.get(i, n) if n == -1 else n for i, n in enumerate(parsed[tensor.name].shape))
        return replace(tensor, shape=tuple(shape))

    inputs, outputs = tuple(map(typed, interface.inputs)), tuple(shaped(typed(t)) for t in interface.outputs)
    engine, layers = builder.build(options, profiles, title), builder.layer_counts()
    shapes = [
        ParsedShapes(sizes=point, outputs=builder.output_shapes({t.name: t.at(point) for t in inputs}))
        for _, point in sizes.checked_points(ranges)
    ]
    return Built(engine, inputs, outputs, profiles, layers, shapes)


def save(built: Built, spec: BuildSpec, backend: trt.Backend, folder: Path) -> None:
    """Write the engine with copies of its plugins, so that the folder is all that a server needs."""
    (folder / FILE).write_bytes(built.engine)
    copies = tuple(f"plugins/{number}/{Path(file).name}" for number, file in enumerate(spec.settings.plugins))
    for file, copy in zip(spec.settings.plugins, copies, strict=True):
        (folder / copy).parent.mkdir(parents=True)
        shutil.copyfile(file, folder / copy)
    toolchain = {trt.MODULES[backend.name]: backend.version}
    tensors = built.inputs, built.outputs
    spec.describe(folder, FILE, toolchain, built.profiles, tensors, plugins=copies, network=built.network)
