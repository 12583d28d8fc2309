"""The main path: TensorRT parses an ONNX graph."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

from pipeline.config.engine import Build
from pipeline.data.interface import Interface
from pipeline.data.ranges import Ranges
from pipeline.engine import parser
from pipeline.engine.builder import Builder
from pipeline.graph import files
from pipeline.paths import native
from pipeline.paths.native import Built
from pipeline.paths.recipe import Recipe
from pipeline.runtime import refit
from pipeline.runtime.trt import Backend

__all__ = ["Built", "build", "write"]


def build(graph: Path, interface: Interface, ranges: Ranges, backend: Backend, options: Build, title: str) -> Built:
    builder = Builder(backend, options)
    holds_weights = parser.parse(backend, builder.network, graph)
    built = native.finish(builder, interface, ranges, options, title)
    del holds_weights
    return built


def write(recipe: Recipe, graph: Path, options: Build, folder: Path, title: str | None = None) -> None:
    """Build a graph into a folder, with options that may differ from the recipe's. An empty title hides the bar."""
    backend = native.start(recipe)
    built = build(graph, recipe.interface, recipe.ranges, backend, options, recipe.title if title is None else title)
    if options.strip_weights:
        shutil.copyfile(graph, folder / refit.WEIGHTS)
        for name in files.external_files(files.load(graph)):
            shutil.copyfile(graph.with_name(name), folder / name)
    native.save(built, replace(recipe, settings=recipe.settings.model_copy(update={"build": options})), backend, folder)
