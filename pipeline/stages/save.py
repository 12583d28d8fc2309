"""Load a model, learn its inputs and outputs, and save a snapshot that all later stages start from."""

from __future__ import annotations

from pipeline import sources, tasks
from pipeline.stages import command
from pipeline.stages.job import Job, planned


def run(job: Job) -> None:
    from pipeline.steps.save import save

    settings = planned(job.key.settings.source)
    framework = sources.named(settings.framework).framework()
    with framework.reproducible():
        source = framework.load(settings)
    save(job.name, source, settings, tasks.dataset(settings, planned(job.key.settings.data)), job.output)


if __name__ == "__main__":
    command.main("save", __doc__)
