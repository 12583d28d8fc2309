"""Build a TensorRT engine and its manifest, by the engine's path."""

import functools
from dataclasses import replace
from typing import Any

from pipeline.checks.judge import Judge
from pipeline.config.engine import Tolerances
from pipeline.console import say, warn
from pipeline.data import store
from pipeline.files import hash_file, write_json
from pipeline.graph import files
from pipeline.paths import network, onnx, tf_trt, tuning
from pipeline.paths.recipe import Recipe
from pipeline.plan import provenance
from pipeline.runtime.manifest import Manifest
from pipeline.stages import command, recipes, snapshot
from pipeline.stages.job import Job


def run(job: Job) -> None:
    recipe = recipes.of(job.key, job.engine_reference())
    hashes, named = provenance.trace(job.key, job.layout)
    recipe = replace(recipe, hashes={**recipe.hashes, **hashes}, provenance=named)
    ways = {"onnx": _onnx, "network": _network, "torch-tensorrt": _torch_tensorrt, "tf-trt": _tf_trt}
    if found := ways[recipe.settings.path](job, recipe):
        write_json(job.output / "build.json", found)
        for text in found["warnings"]:
            warn(text)
    manifest = Manifest.load(job.output)
    tools = ", ".join(f"{name} {version}" for name, version in manifest.toolchain.items() if name != "trt-pipeline")
    say(f"{job.name}: {(job.output / manifest.file).stat().st_size / 2**20:.2f} MiB, by {tools}.")


def _onnx(job: Job, recipe: Recipe) -> None:
    graph, options = job.input("precision") / files.MODEL, recipe.settings.build
    make = functools.partial(onnx.write, replace(recipe, hashes={"onnx": hash_file(graph), **recipe.hashes}))
    if options.tune:
        judge = Judge(job.engine_reference(), job.settings(Tolerances))
        write_json(job.output / "tuning.json", {"tuning": tuning.tune(make, graph, options, judge, job.output)})
    else:
        make(graph, options, job.output)


def _network(job: Job, recipe: Recipe) -> None:
    network.write(recipe, snapshot.of(job).weights(), job.output)


def _torch_tensorrt(job: Job, recipe: Recipe) -> dict[str, Any]:
    from pipeline.paths import torch_tensorrt  # it imports PyTorch

    example = store.load_arrays(job.input("save") / store.EXAMPLE)
    return torch_tensorrt.write(recipe, snapshot.of(job).flat, example, job.output)


def _tf_trt(job: Job, recipe: Recipe) -> dict[str, Any]:
    example = store.load_arrays(job.input("save") / store.EXAMPLE)
    return tf_trt.write(recipe, job.input("save") / "saved_model", example, job.output)


if __name__ == "__main__":
    command.main("build", __doc__)
