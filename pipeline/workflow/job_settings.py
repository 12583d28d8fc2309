"""The settings that one job depends on. A group is None where the job does not use it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from pipeline import paths
from pipeline.config.build import BuildSettings
from pipeline.config.dims import Dims
from pipeline.config.engine import Nms, Preprocess
from pipeline.config.fields import Section
from pipeline.config.model import DataSettings, ExportSettings, SourceSettings
from pipeline.config.precision import PrecisionSettings
from pipeline.config.release import Gate, Package
from pipeline.config.tolerances import Tolerances
from pipeline.results import Baseline, PlannedEngine

# A key's file lists the settings of all groups side by side, as params.yaml does. One setting marks each group.
_GROUPS: dict[str, tuple[type[BaseModel], str]] = {
    "source": (SourceSettings, "framework"),
    "data": (DataSettings, "data"),
    "export": (ExportSettings, "exporter"),
    "conversion": (PrecisionSettings, "repair"),
    "build": (BuildSettings, "build"),
    "tolerances": (Tolerances, "max_error"),
    "gate": (Gate, "require_gpu"),
    "package": (Package, "allow_unverified"),
}


class JobSettings(Section):
    source: SourceSettings | None = None
    data: DataSettings | None = None
    export: ExportSettings | None = None
    conversion: PrecisionSettings | None = None
    build: BuildSettings | None = None  # with the backend chosen
    tolerances: Tolerances | None = None  # with the precision's defaults filled in

    precision: str | None = None  # where there is no `conversion` to hold it
    dims: Dims | None = None  # the model's, where there is no `data` to hold them
    skip_rewrites: tuple[str, ...] | None = None
    engine_dims: Dims | None = None
    preprocess: Preprocess | None = None
    nms: Nms | None = None
    profiles: tuple[Dims, ...] | None = None
    tensorflow: str | None = None  # its version in the interpreter that the path builds in
    target: str | None = None  # the GPU that alone runs this job
    made_from: str | None = None  # on a target's last job: a hash of the engine's settings and inputs

    engines: dict[str, PlannedEngine] | None = None
    plan: str | None = None  # a hash of all the keys of models and engines
    baseline: Baseline | None = None  # the engines at `gate.baseline`
    template: str | None = None  # in the plans of release 0.1: a hash of the report's page
    gate: Gate | None = None
    package: Package | None = None
    deployed: str | None = None  # a hash of the keys of the packaged engines, and of the rules for releasing them
    served: dict[str, str | None] | None = None  # the engine of each model in the Triton repository

    @property
    def engine_precision(self) -> str:
        return self.conversion.precision if self.conversion else str(self.precision)

    def changed(self, **changes: object) -> JobSettings:
        return self.model_copy(update=changes)

    def user_code(self) -> list[str]:
        """Return the settings that name the user's model, samples and functions."""
        named = [self.source.source, *self.source.custom_objects] if self.source else []
        optional = self.data and self.data.data, *(self.tolerances.functions().values() if self.tolerances else ())
        named += [text for text in optional if isinstance(text, str)]
        return [*named, *(paths.named(self.build.path).functions(self.build).values() if self.build else ())]

    def to_json(self) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json").items():
            if value is not None:
                flat |= value if name in _GROUPS else {name: value}
        if self.baseline:
            flat["baseline"] = self.baseline.to_json()
        return flat

    @classmethod
    def from_json(cls, flat: Mapping[str, Any]) -> JobSettings:
        left, groups = dict(flat), {}
        for name, (group, marker) in _GROUPS.items():
            if marker in flat:
                groups[name] = {setting: left.pop(setting) for setting in group.model_fields if setting in left}
        if "gate" in groups and isinstance(baseline := flat.get("baseline"), dict):  # both have this name
            left["baseline"], groups["gate"]["baseline"] = baseline, baseline["revision"]
        return cls.model_validate({**left, **groups})
