"""Build an engine from an ONNX file."""

from __future__ import annotations

import functools
import shutil
from dataclasses import replace
from pathlib import Path

from pipeline.building import parser
from pipeline.building.builder import Builder
from pipeline.config.build import Build
from pipeline.files import hash_file
from pipeline.graph import files
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.paths import native
from pipeline.paths.base import BuildInputs
from pipeline.paths.build_spec import BuildSpec
from pipeline.paths.onnx import tuning
from pipeline.results import BuildResult
from pipeline.runtime import refit


def build(spec: BuildSpec, inputs: BuildInputs, folder: Path) -> BuildResult:
    make = functools.partial(write, replace(spec, hashes={"onnx": hash_file(inputs.graph), **spec.hashes}))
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
    holds_weights = parser.parse(builder, graph, spec.skip_rewrites)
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
