"""A key holds all that a job's output depends on, apart from the outputs of earlier jobs."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from pipeline.files import hash_json, read_json_object, write_json
from pipeline.plan.layout import ALL, STAGES, Layout

JobId = tuple[str, str]  # a stage and a name


@dataclass(frozen=True)
class Key:
    stage: str
    name: str
    model: str | None = None
    skip: str | None = None  # why the job has nothing to do
    settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str | None] = field(default_factory=dict)
    gpu: dict[str, str] | None = None

    def __str__(self) -> str:
        return self.stage if STAGES[self.stage].per == "project" else f"{self.stage}@{self.name}"

    @property
    def digest(self) -> str:
        return hash_json(asdict(self))

    def name_in(self, stage: str) -> str:
        """Return the name under which another stage works for this job."""
        return {"model": str(self.model), "engine": self.name, "project": ALL}[STAGES[stage].per]

    def reads(self) -> list[JobId]:
        stages = STAGES[self.stage].reads
        if self.stage == "report":
            return [(stage, engine) for engine in self.settings["engines"] for stage in stages]
        return [(stage, self.name_in(stage)) for stage in stages]

    def save(self, layout: Layout) -> None:
        write_json(layout.key(self.stage, self.name), asdict(self))

    @classmethod
    def recorded(cls, layout: Layout, stage: str, name: str) -> Key | None:
        """Return the key that the last plan wrote."""
        return cls.from_json(read_json_object(layout.key(stage, name)))

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Key | None:
        try:
            return cls(**record)
        except TypeError:
            return None
