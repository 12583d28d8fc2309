"""Restore the model that `save` wrote."""

from typing import Any

from pipeline import sources
from pipeline.config.model import SourceSettings
from pipeline.data.interface import Interface
from pipeline.stages.job import Job


def of(job: Job) -> Any:
    """Return a `Snapshot`, with whatever its framework adds to that."""
    settings, saved = job.settings(SourceSettings), job.input("save")
    return sources.named(settings.framework).restore(settings, saved, Interface.load(saved))
