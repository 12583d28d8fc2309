"""What a stage is given."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pipeline import sources
from pipeline.data import ranges
from pipeline.data.interface import Interface
from pipeline.plan.key import Key
from pipeline.plan.layout import STAGES, Layout
from pipeline.results import Record
from pipeline.sources.base import Snapshot

if TYPE_CHECKING:
    from pipeline.checks.comparator import Comparator
    from pipeline.data.store import Reference
    from pipeline.paths.build_spec import BuildSpec

T = TypeVar("T")
R = TypeVar("R", bound=Record)
SKIPPED = "skipped.json"


def planned(group: T | None) -> T:
    """Return a group of settings that the plan always gives this stage."""
    assert group is not None
    return group


@dataclass(frozen=True)
class Job:
    """One stage for one name. Settings come from the key alone, so nothing else can affect the output."""

    key: Key
    layout: Layout
    output: Path  # an empty folder, which becomes the stage's output if the job succeeds

    @property
    def name(self) -> str:
        return self.key.name

    def input(self, stage: str) -> Path:
        assert stage in STAGES[self.key.stage].reads, f"{self.key.stage} does not depend on {stage}"
        return self.layout.output(stage, self.key.name_in(stage))

    def save_result(self, result: Record) -> None:
        if result.model_fields_set:
            result.save(self.output / f"{self.key.stage}.json")

    def result_of(self, stage: str, kind: type[R]) -> R:
        path = self.input(stage) / f"{stage}.json"
        return kind.load(path) if path.exists() else kind()

    def ranges(self, interface: Interface) -> ranges.Ranges:
        return ranges.resolve(interface, planned(self.key.settings.data).dims, self.key.settings.engine_dims or {})

    def snapshot(self) -> Snapshot:
        """Restore the model that `save` wrote."""
        settings, saved = planned(self.key.settings.source), self.input("save")
        framework = sources.named(settings.framework).framework()
        with framework.reproducible():
            return framework.restore(settings, saved, Interface.load(saved))

    def engine_reference(self) -> Reference:
        """Return the source model's outputs at this engine's shapes."""
        from pipeline.data.store import Reference

        cases = self.input("cases")
        return Reference(self.input("reference") if (cases / SKIPPED).exists() else cases)

    def comparator(self, seen: frozenset[int] = frozenset()) -> Comparator:
        from pipeline.checks.comparator import Comparator

        return Comparator(self.engine_reference(), planned(self.key.settings.tolerances), seen)

    def build_spec(self, key: Key) -> BuildSpec:
        """Describe this engine's build, from a key that holds its settings."""
        from pipeline.paths.build_spec import BuildSpec

        settings = key.settings
        spec = BuildSpec.of(
            key.name, settings.engine_precision, planned(settings.build), self.engine_reference(), key.gpu
        )
        return replace(spec, hashes={"plan": key.digest}, skip_rewrites=settings.skip_rewrites or ())
