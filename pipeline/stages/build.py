"""Build a TensorRT engine and its manifest, by the engine's path."""

from __future__ import annotations

from dataclasses import replace

from pipeline.paths.base import BuildInputs
from pipeline.stages import command
from pipeline.stages.job import Job


def run(job: Job) -> None:
    from pipeline.graph import files
    from pipeline.plan import provenance
    from pipeline.steps.build import build

    spec, traced = job.build_spec(job.key), provenance.of_job(job.key, job.layout)
    spec = replace(spec, hashes={**spec.hashes, **traced.hashes}, provenance=traced.names)
    inputs = BuildInputs(job.input("save"), job.input("precision") / files.MODEL, job.snapshot, job.comparator)
    job.save_result(build(spec, inputs, job.output))


if __name__ == "__main__":
    command.main("build", __doc__)
