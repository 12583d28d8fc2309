"""Build an engine from an ONNX file."""

from __future__ import annotations

import functools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from pipeline.building import parser
from pipeline.building.builder import Builder
from pipeline.config.build import Build
from pipeline.graph import files
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.paths import native
from pipeline.paths.base import BuildInputs
from pipeline.paths.build_spec import BuildSpec
from pipeline.paths.onnx import tuning
from pipeline.results import BuildResult
from pipeline.runtime import Engine, refit
from pipeline.runtime.manifest import Tensor


def build(spec: BuildSpec, inputs: BuildInputs, folder: Path) -> BuildResult:
    make = functools.partial(write, replace(spec, hashes={**spec.hashes, **files.hashes(inputs.graph)}))
    if spec.settings.build.tune:
        backend, options = native.start(spec), spec.settings.build
        if options.aux_streams is None:  # a limit that guards against a race is no matter of speed
            options = options.model_copy(update={"aux_streams": backend.spec.default_aux_streams(backend.version)})
        return tuning.tune(make, inputs.graph, options, inputs.comparator(), folder)
    return make(inputs.graph, spec.settings.build, folder)


def write(spec: BuildSpec, graph: Path, options: Build, folder: Path, title: str | None = None) -> BuildResult:
    """Build a graph into a folder, with options that may differ from the spec's. An empty title hides the bar."""
    backend = native.start(spec)
    builder = Builder(backend, options)
    holds_weights = parser.parse(builder, graph, spec.skip_rewrites, spec.precision == "fp16")
    built = native.finish(builder, spec.interface, spec.ranges, options, spec.title if title is None else title)
    result = BuildResult(parsed_shapes=built.parsed_shapes, rewrites=builder.rewrites)
    if warnings := [text for name in builder.rewrites if (text := rewrite_named(name).warning)]:
        result = result.model_copy(update={"warnings": warnings})
    del holds_weights, builder
    if options.strip_weights:
        shutil.copyfile(graph, folder / refit.WEIGHTS)
        for name in files.external_files(graph):
            shutil.copyfile(graph.with_name(name), folder / name)
    native.save(built, replace(spec, settings=spec.settings.model_copy(update={"build": options})), backend, folder)
    return result


@contextmanager
def trial_engine(spec: BuildSpec, model: ir.Model) -> Iterator[Engine]:
    """Build a graph, and load it for the block. It may have float32 outputs after the model's own."""
    known = spec.interface.outputs
    marked = (Tensor(str(value.name), "float32", ()) for value in list(model.graph.outputs)[len(known) :])
    spec = replace(spec, interface=replace(spec.interface, outputs=(*known, *marked)))
    with tempfile.TemporaryDirectory() as scratch:
        files.save(model, graph := Path(scratch, files.MODEL))
        (folder := Path(scratch, "engine")).mkdir()
        write(spec, graph, spec.settings.build, folder, title="")
        with Engine.load(folder, graphs=False, cache=False) as engine:
            yield engine
