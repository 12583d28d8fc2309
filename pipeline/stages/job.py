"""What a stage is given."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, TypeAdapter

from pipeline.config.dims import Dims
from pipeline.data import ranges
from pipeline.data.interface import Interface
from pipeline.data.store import Reference
from pipeline.plan.key import Key
from pipeline.plan.layout import STAGES, Layout

S = TypeVar("S", bound=BaseModel)
SKIPPED = "skipped.json"
SEEN = "seen.json"  # the samples that calibration and repair saw


@dataclass(frozen=True)
class Job:
    """One stage for one name. Settings come from the key alone, so nothing else can affect the output."""

    key: Key
    layout: Layout
    output: Path  # an empty folder, which becomes the stage's output if the job succeeds

    @property
    def name(self) -> str:
        return self.key.name

    def settings(self, group: type[S]) -> S:
        return group.model_validate({name: self.key.settings[name] for name in group.model_fields})

    def input(self, stage: str) -> Path:
        assert stage in STAGES[self.key.stage].reads, f"{self.key.stage} does not depend on {stage}"
        return self.layout.output(stage, self.key.name_in(stage))

    def ranges(self, interface: Interface) -> ranges.Ranges:
        layers = [self.key.settings.get(name, {}) for name in ("dims", "engine_dims")]
        return ranges.resolve(interface, *map(TypeAdapter(Dims).validate_python, layers))

    def engine_reference(self) -> Reference:
        """Return the source model's outputs at this engine's shapes."""
        cases = self.input("cases")
        return Reference(self.input("reference") if (cases / SKIPPED).exists() else cases)
