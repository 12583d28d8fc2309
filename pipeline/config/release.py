"""The settings that say where engines run, which may pass, and which are shipped."""

from __future__ import annotations

from pydantic import Field

from pipeline.config.fields import Section


class Target(Section):
    """One kind of GPU."""

    gpu: str = Field(min_length=1)
    """Its whole name, as `nvidia-smi -L` prints it."""
    accelerator: str | None = None
    """For `fleet`: the Ray accelerator type of its workers, such as L4."""
    resource: str | None = None
    """For `fleet`: a custom Ray resource that its workers have."""


class Gate(Section):
    require_gpu: bool = False
    """Let only engines that have run on a GPU pass."""
    target: str | None = None
    """Leave out the engines of other targets."""


class Package(Section):
    allow_unverified: bool = False
    """Also package engines that no GPU has run."""
    target: str | None = None
    """Leave out the engines of other targets."""
