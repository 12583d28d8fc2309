"""What a step is given."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pipeline import backends, paths, sources, tasks
from pipeline.checks.comparator import Comparator
from pipeline.data.feeds import Dataset
from pipeline.data.interface import Interface
from pipeline.data.store import Reference
from pipeline.paths.build_spec import BuildSpec
from pipeline.results import Record
from pipeline.sources.base import PartOfAnApplication, Snapshot, Source
from pipeline.workflow.declarations import STEPS
from pipeline.workflow.key import Key, planned
from pipeline.workflow.stamps import SKIPPED
from pipeline.workflow.workspace import RawSamples, Workspace

R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Job:
    """One step for one model or engine. Settings come from the key alone, so nothing else can affect the output."""

    key: Key
    workspace: Workspace
    output: Path  # an empty folder, which becomes the step's output if the job succeeds

    @property
    def name(self) -> str:
        return self.key.name

    def input(self, stage: str) -> Path:
        assert stage in STEPS[self.key.stage].reads, f"{self.key.stage} does not depend on {stage}"
        return self.workspace.output(stage, self.key.name_in(stage))

    def save_result(self, result: Record) -> None:
        if result.model_fields_set:
            result.save(self.output / f"{self.key.stage}.json")

    def result_of(self, stage: str, kind: type[R]) -> R:
        path = self.input(stage) / f"{stage}.json"
        return kind.load(path) if path.exists() else kind()

    def source(self) -> Source:
        """Load the model as the user has it."""
        return self._source

    @functools.cached_property
    def _source(self) -> Source:
        settings, objects = planned(self.key.settings.source), self.workspace.objects
        framework = sources.named(settings.framework).framework()
        with framework.reproducible(self.workspace.own_process):
            if objects.model is None:
                return framework.load(settings)
            objects.adopted = objects.adopted or framework.adopt(objects.model, settings)
            return objects.adopted

    def snapshot(self) -> Snapshot:
        """Restore the model that `save` wrote."""
        settings, saved = planned(self.key.settings.source), self.input("save")
        if self.workspace.objects.model is not None:
            return self.source().restore(saved, Interface.load(saved))
        framework = sources.named(settings.framework).framework()
        with framework.reproducible(self.workspace.own_process):
            return framework.restore(settings, saved, Interface.load(saved))

    def dataset(self) -> Dataset:
        settings, given = planned(self.key.settings.data), self.workspace.objects.samples
        if isinstance(given, RawSamples):
            settings, given = settings.model_copy(update={"data": str(given.folder)}), None
        data = tasks.dataset(model := planned(self.key.settings.source), settings)
        if model.module and isinstance(source := self.source(), PartOfAnApplication):
            return source.recorded(data)
        return replace(data, spooled=given.spooled, reader=None) if given else data

    def engine_reference(self) -> Reference:
        """Return the source model's outputs at this engine's shapes."""
        cases = self.input("cases")
        return Reference(self.input("reference") if (cases / SKIPPED).exists() else cases)

    def comparator(self, seen: frozenset[int] = frozenset()) -> Comparator:
        tolerances = planned(self.key.settings.tolerances)
        return Comparator(self.engine_reference(), tolerances, seen, **self.workspace.objects.functions)

    def build_spec(self, key: Key) -> BuildSpec:
        """Describe this engine's build, from a key that holds its settings."""
        settings, reference = key.settings, self.engine_reference()
        build, interface, skipped = planned(settings.build), reference.with_output_axes(), settings.skip_rewrites or ()
        # A portable backend needs a GPU for some builds, and ties no engine to it.
        gpu = None if backends.named(build.backend).portable and paths.named(build.path).portable else key.gpu
        precision = settings.engine_precision
        return BuildSpec(key.name, precision, build, interface, reference.ranges, gpu, skip_rewrites=skipped)
