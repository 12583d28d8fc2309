"""Write the graph that TensorRT is given, in the engine's precision."""

from __future__ import annotations

from pipeline.plan.host import Host
from pipeline.plan.key import Key
from pipeline.plan.memo import Memo
from pipeline.stages import command
from pipeline.stages.job import Job, planned


def run(job: Job) -> None:
    from pipeline.graph import files
    from pipeline.steps.precision import convert_precision

    settings, simplified = planned(job.key.settings.conversion), job.input("simplify") / files.MODEL
    comparator = job.comparator() if job.key.settings.tolerances else None
    build = job.build_spec(key) if (key := _build_key(job)) else None
    reference = job.engine_reference()
    job.save_result(convert_precision(job.name, simplified, reference, settings, comparator, build, job.output))


def _build_key(job: Job) -> Key | None:
    """Return a key with the build's settings, if this machine has that backend. This stage does not need it."""
    if job.key.settings.build:
        return job.key
    key = Key.recorded(job.layout, "build", job.name)
    if not key or not (build := key.settings.build):
        return None
    host = Host(Memo(job.layout))
    as_planned = all(host.version(library) == version for library, version in key.libraries.items())
    return key if as_planned and not host.cannot_build(build.backend) else None


if __name__ == "__main__":
    command.main("precision", __doc__)
