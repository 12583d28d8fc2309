"""Build a graph for the exact shapes of one feed, for the ONNX backend. It is rewritten, and not checked."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from pipeline.building import parser
from pipeline.building.builder import Builder
from pipeline.config.build import BuildSettings
from pipeline.data.interface import Interface
from pipeline.graph import edit, files, simplify
from pipeline.paths import native
from pipeline.paths.build_spec import BuildSpec
from pipeline.runtime.manifest import Arrays, Tensor

# A GPU's division may round a tie to the other step. Only validation can show that to be harmless.
UNCHECKED_REWRITES = ("quantized",)
_SMALL = 64  # values: axes, pads, scales and the like


def write(model: ir.Model, feed: Arrays, settings: BuildSettings, folder: Path) -> None:
    """Write an engine and its manifest. An input that the manifest lacks is a constant of that engine.

    TensorRT wants some inputs as constants, and tells only by refusing. So it is offered ever more of them.
    """
    later = list(feed)[1:]
    small = {name for name in later if feed[name].size <= _SMALL}
    offers = [set(), {name for name in small if feed[name].dtype.kind != "f"}, small, set(later)]
    refusals = []
    for constants in dict.fromkeys(map(frozenset, offers)):
        try:
            return _write(model, feed, constants, settings, folder)
        except parser.Refused as refusal:
            refusals.append(refusal)
    raise refusals[-1]


def _write(model: ir.Model, feed: Arrays, constants: frozenset[str], settings: BuildSettings, folder: Path) -> None:
    inputs = tuple(Tensor(name, a.dtype.name, a.shape) for name, a in feed.items() if name not in constants)
    outputs = tuple(Tensor(str(value.name), "float32", ()) for value in model.graph.outputs)
    spec = BuildSpec(
        model.graph.name or "model", "fp32", settings, Interface(inputs, None, None, {}, {}, False, outputs), {}
    )
    backend = native.start(spec)
    files.save(_fixed(model.clone(), feed, constants), graph := folder / files.MODEL)
    builder = Builder(backend, settings.build)
    holds_weights = parser.parse(builder, graph)
    graph.unlink()
    if sets_shapes := builder.shape_inputs():
        return _write(model, feed, constants.union(sets_shapes), settings, folder)
    built = native.finish(builder, spec.interface, {}, settings.build, title="")
    del holds_weights
    return native.save(built, spec, backend, folder)


def _fixed(model: ir.Model, feed: Arrays, constants: frozenset[str]) -> ir.Model:
    for value in list(model.graph.inputs):
        if value.name in feed:
            value.shape = ir.Shape(feed[value.name].shape)
        if value.name in constants:
            value.const_value = ir.tensor(feed[value.name], name=value.name)
            model.graph.register_initializer(value)
        if value.is_initializer():
            model.graph.inputs.remove(value)
    simplify.prepare(model)
    edit.name_nodes(model)
    simplify.lower(model, UNCHECKED_REWRITES)
    return model
