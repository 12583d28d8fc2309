"""Build a TensorRT engine and its manifest, by the engine's path."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pipeline import paths
from pipeline.config.task_kinds import PROCESSOR
from pipeline.console import say, warn
from pipeline.files import copy_file, hash_file, visible_files
from pipeline.graph import files
from pipeline.paths.base import BuildInputs
from pipeline.paths.build_spec import BuildSpec
from pipeline.results import BuildResult
from pipeline.runtime.manifest import Manifest
from pipeline.workflow import provenance
from pipeline.workflow.job import Job


def run(job: Job) -> None:
    lineage = provenance.of_build(job.key, job.workspace)
    spec = replace(job.build_spec(job.key), hashes=lineage.hashes, provenance=lineage.names)
    inputs = BuildInputs(job.input("save"), job.input("precision") / files.MODEL, job.snapshot, job.comparator)
    job.save_result(write(spec, inputs, job.output))


def write(spec: BuildSpec, inputs: BuildInputs, folder: Path) -> BuildResult:
    result = paths.named(spec.settings.path).build(spec, inputs, folder)
    for text in result.warnings:
        warn(text)
    manifest = Manifest.load(folder)
    if (processor := inputs.saved / PROCESSOR).is_dir():
        hashes = {file.relative_to(inputs.saved).as_posix(): hash_file(file) for file in visible_files(processor)}
        for name in hashes:
            copy_file(inputs.saved / name, folder / name)
        replace(manifest, files=manifest.files | hashes).save(folder)
    tools = ", ".join(f"{name} {version}" for name, version in manifest.toolchain.items() if name != "trt-pipeline")
    size = round((folder / manifest.file).stat().st_size / 2**20, 2)
    say(f"{spec.name}: {size:.2f} MiB, by {tools}.")
    return result.model_copy(update={"size_mib": size})
