"""A key holds all that a job's output depends on, apart from the outputs of earlier jobs."""

from __future__ import annotations

import functools
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pipeline.files import hash_json, read_json_object, write_json
from pipeline.plan import ownership
from pipeline.plan.job_settings import JobSettings
from pipeline.plan.layout import ALL, STAGES, Layout, whole
from pipeline.runtime.manifest import Gpu

JobId = tuple[str, str]  # a stage and a name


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
    traced: dict[str, str | None] = field(default_factory=dict)  # what the job's last run read; see plan/traced.py

    def __str__(self) -> str:
        return self.stage if STAGES[self.stage].per == "project" else f"{self.stage}@{self.name}"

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
        return {"model": str(self.model), "engine": self.name, "project": ALL}[STAGES[stage].per]

    def reads(self) -> list[JobId]:
        stages = STAGES[self.stage].reads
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

    def save(self, layout: Layout) -> None:
        write_json(layout.key(self.stage, self.name), self.to_json())
        if "/" in self.name:
            list_parts(layout, self.stage, whole(self.name))

    @classmethod
    def recorded(cls, layout: Layout, stage: str, name: str) -> Key | None:
        """Return the key that the last plan wrote."""
        return cls.from_json(read_json_object(layout.key(stage, name)))

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Key | None:
        """Return None for a record that is damaged."""
        try:
            gpu = Gpu(**record["gpu"]) if record["gpu"] else None
            return cls(**{**record, "settings": JobSettings.from_json(record["settings"]), "gpu": gpu})
        except (KeyError, TypeError, ValueError):
            return None


def list_parts(layout: Layout, stage: str, name: str) -> None:
    """Write the file that DVC's stage depends on, so that it changes with the key of any part."""
    keys = (Key.recorded(layout, stage, part) for part in ownership.planned(layout, stage) if whole(part) == name)
    write_json(layout.key(stage, name), {"parts": {key.name: key.digest for key in keys if key}})
