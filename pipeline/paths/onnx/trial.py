"""Build and load a throwaway engine of a graph, for repair and for bisect."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from pipeline.graph import files
from pipeline.paths.build_spec import BuildSpec
from pipeline.paths.onnx import building
from pipeline.runtime import Engine
from pipeline.runtime.manifest import Tensor


@contextmanager
def engine_of(spec: BuildSpec, model: ir.Model) -> Iterator[Engine]:
    """The graph may have float32 outputs after the model's own."""
    known = spec.interface.outputs
    marked = (Tensor(str(value.name), "float32", ()) for value in list(model.graph.outputs)[len(known) :])
    spec = replace(spec, interface=replace(spec.interface, outputs=(*known, *marked)))
    with tempfile.TemporaryDirectory() as scratch:
        files.save(model, graph := Path(scratch, files.MODEL))
        (folder := Path(scratch, "engine")).mkdir()
        building.write(spec, graph, spec.settings.build, folder, title="")
        with Engine.load(folder, graphs=False, cache=False) as engine:
            yield engine
