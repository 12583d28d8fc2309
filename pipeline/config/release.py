"""The settings that say where engines run, which may pass, and which are shipped."""

from __future__ import annotations

from pydantic import Field, model_validator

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
    """Let only `passed` engines through."""
    target: str | None = None
    """Leave out the engines of other targets."""
    baseline: str | None = Field(default=None, min_length=1)
    """A git revision, such as the last release's tag, whose `reports/metrics.json` the engines are compared with."""
    max_accuracy_drop: float | None = Field(default=None, ge=0, le=1)
    """The most that an engine's accuracy may be below the baseline's; 0.01 is one point."""
    max_slowdown: float | None = Field(default=None, ge=0)
    """The most that an engine may be slower than the baseline's, on the same kind of GPU; 0.1 is 10%."""
    allow_interface_change: bool = False
    """Accept other inputs or outputs than the baseline's, or a narrower range of shapes."""

    @model_validator(mode="after")
    def _has_a_baseline(self) -> Gate:
        if not self.baseline and (self.max_accuracy_drop, self.max_slowdown) != (None, None):
            raise ValueError("a limit needs a `baseline` to compare with. Add one, such as `baseline: v1`.")
        return self


class Package(Section):
    allow_unverified: bool = False
    """Also package engines that are `unverified`."""
    target: str | None = None
    """Leave out the engines of other targets."""
