"""A key holds all that a job's output depends on, apart from the outputs of earlier jobs."""

from __future__ import annotations

import functools
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from pipeline.files import hash_json
from pipeline.runtime.manifest import Gpu
from pipeline.workflow.declarations import ALL, STEPS
from pipeline.workflow.job_settings import JobSettings

JobId = tuple[str, str]  # a stage and a name
T = TypeVar("T")


def planned(group: T | None) -> T:
    """Return a group of settings that the plan always gives this step."""
    assert group is not None
    return group


@dataclass(frozen=True, eq=False)
class Key:
    stage: str
    name: str
    model: str | None = None
    skip: str | None = None  # why the job has nothing to do
    settings: JobSettings = field(default_factory=JobSettings)
    files: dict[str, str] = field(default_factory=dict)  # the user's, with their hashes
    code: dict[str, str] = field(default_factory=dict)  # our modules, with their revisions
    libraries: dict[str, str | None] = field(default_factory=dict)
    gpu: Gpu | None = None
    traced: dict[str, str | None] = field(default_factory=dict)  # what the job's last run read; see traced.py

    def __str__(self) -> str:
        return self.stage if STEPS[self.stage].per == "project" else f"{self.stage}@{self.name}"

    @functools.cached_property
    def digest(self) -> str:
        """Settings at their defaults are left out, so a release that adds one changes no key."""
        return hash_json(self._with(self.settings.model_dump(mode="json", exclude_defaults=True)))

    @property
    def planned_digest(self) -> str:
        """The digest of all that is known before the job has run."""
        return replace(self, traced={}).digest if self.traced else self.digest

    def __eq__(self, other: object) -> bool:
        """Unlike Python's own comparison, this tells apart two orders of a mapping, and 1 from 1.0."""
        return isinstance(other, Key) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def with_settings(self, **changes: object) -> Key:
        return replace(self, settings=self.settings.changed(**changes))

    def name_in(self, stage: str) -> str:
        """Return the name under which another stage works for this job."""
        return {"model": str(self.model), "engine": self.name, "project": ALL}[STEPS[stage].per]

    def reads(self) -> list[JobId]:
        stages = STEPS[self.stage].reads
        if self.settings.engines is not None:
            return [(stage, engine) for engine in self.settings.engines for stage in stages]
        return [(stage, self.name_in(stage)) for stage in stages]

    def _with(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "name": self.name,
            "model": self.model,
            "skip": self.skip,
            "settings": settings,
            "files": self.files,
            "code": self.code,
            "libraries": self.libraries,
            "gpu": asdict(self.gpu) if self.gpu else None,
            **({"traced": self.traced} if self.traced else {}),
        }

    def to_json(self) -> dict[str, Any]:
        return self._with(self.settings.to_json())

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Key | None:
        """Return None for a record that is damaged."""
        try:
            gpu = Gpu(**record["gpu"]) if record["gpu"] else None
            return cls(**{**record, "settings": JobSettings.from_json(record["settings"]), "gpu": gpu})
        except (KeyError, TypeError, ValueError):
            return None
