"""The part of `validate` that converts and builds a failed engine again, into that step's own output."""

from __future__ import annotations

import functools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pipeline.checks import failures
from pipeline.checks.comparator import Run
from pipeline.checks.findings import Findings
from pipeline.console import say, warn
from pipeline.graph import cpu, files
from pipeline.paths.base import BuildInputs
from pipeline.precision.conversion import Conversion
from pipeline.results import BuildResult, PrecisionResult, RecordedRepair, Verdict
from pipeline.runtime import Engine
from pipeline.runtime.manifest import Manifest
from pipeline.workflow.job import Job
from pipeline.workflow.key import planned
from pipeline.workflow.stamps import RECORDED_REPAIR, REPAIRED
from pipeline.workflow.steps import build, precision

_MARGIN = 0.8  # of `search.aim`, as a few cases now stand for all that are like them


class Repairs:
    def __init__(self, job: Job) -> None:
        self._job, self._settings = job, planned(job.key.settings.conversion)
        self._first, self._choices = Manifest.load(job.input("build")), precision.choices(job.input("precision"))
        self.engine, self.converted = job.input("build"), job.input("precision")

    @functools.cached_property
    def _conversion(self) -> Conversion:
        return Conversion(precision.source(self._job), self._settings, self._job.engine_reference(), self._choices)

    def take_recorded(self) -> bool:
        """Lift what a GPU has lifted, if the project has a record of that for this very graph."""
        name = RECORDED_REPAIR.format(self._job.name)
        if name not in self._job.key.files:
            return False
        record = RecordedRepair.load(self._job.workspace.root / name)
        if record.graph != self._graph_hashes:
            warn(f"{name} is for another graph, and is not applied. Run `dvc repro` on a GPU, which writes it again.")
            return False
        say(f"{self._job.name}: it is repaired as {name} says.")
        taken = {"lifted": record.lifted, "seen": record.seen, "repair": record.repair}
        self._conversion.choices = self._choices.model_copy(update=taken)
        return True

    @property
    def _graph_hashes(self) -> dict[str, str]:
        return {name: digest for name, digest in self._first.hashes.items() if name.startswith("onnx")}

    def can_help(self, found: Verdict, findings: Findings) -> bool:
        """A rate that has failed on the held-out samples is no case to repair with, as none would be left to judge."""
        last = precision.choices(self.converted).repair
        if not last or "shape" in found.failed_checks:
            return False
        on_engines = found.first_difference == "engine" and self._settings.repair != "cpu"
        if "run" in found.failed_checks:  # TensorRT fails on some mixes of precisions, which the CPU cannot know
            return on_engines and last.scored_on == "cpu" and last.lifted_nodes > 0
        has_cases = bool(findings.failed_batches or findings.failed_steps)
        if on_engines:
            return last.scored_on == "cpu" or (last.outcome == "met" and has_cases)
        return found.first_difference == "precision" and last.outcome in ("met", "time limit") and has_cases

    def search(self, found: Verdict, findings: Findings) -> bool:
        """Repair with the cases that have failed. Return whether there is a graph to build."""
        job, conversion, on_engines = self._job, self._conversion, found.first_difference == "engine"
        say(f"{job.name}: it has failed, and is repaired {'on the GPU' if on_engines else 'with those samples'}.")
        before, comparator = conversion.choices.lifted, job.comparator()
        spec, scored_on = (job.build_spec(job.key), "engine") if on_engines else (None, "cpu")
        if "run" in found.failed_checks:
            return conversion.repair_anew(comparator, precision.opener(job, spec))
        if not failures.worst(comparator.reference, findings):
            conversion.repair_on_samples(comparator, scored_on, precision.opener(job, spec))
            return conversion.choices.lifted != before
        with tempfile.TemporaryDirectory() as folder:
            with self._failed(on_engines) as run:
                cases, samples = failures.record(comparator, findings, run, on_engines, Path(folder))
            if spec and (points := failures.points(cases)):
                spec = spec.around(*points)
            search = self._settings.search.model_copy(update={"aim": _MARGIN * self._settings.search.aim})
            conversion.repair(comparator.on(cases), samples, scored_on, precision.opener(job, spec), search)
        return conversion.choices.lifted != before

    @contextmanager
    def _failed(self, on_the_gpu: bool) -> Iterator[Run]:
        if on_the_gpu:
            with Engine.load(self.engine, pad=False, allow_failed=True) as engine:
                yield engine
        else:
            yield cpu.faithful_runner(self.converted / files.MODEL)

    def last_search(self) -> dict[str, object]:
        return {"repair": self._conversion.choices.repair}

    def build(self) -> tuple[PrecisionResult, BuildResult]:
        job, first, choices = self._job, self._first, self._conversion.choices
        hashes = {name: own for name, own in first.hashes.items() if name not in ("engine", *self._graph_hashes)}
        provenance = {**first.provenance, "repaired_from": first.hashes["engine"]}
        spec = replace(job.build_spec(job.key), hashes=hashes, provenance=provenance)
        with tempfile.TemporaryDirectory() as scratch:
            (graph := Path(scratch, REPAIRED)).mkdir()
            (engine := Path(scratch, "engine")).mkdir()
            result = precision.write(job, self._conversion, graph)
            inputs = BuildInputs(job.input("build"), graph / files.MODEL, job.snapshot, job.comparator)
            built = build.write(spec, inputs, engine)
            shutil.rmtree(job.output)
            self.engine = shutil.copytree(engine, job.output)
            shutil.move(graph, job.output)
        self.converted = job.output / REPAIRED
        if job.key.gpu:
            found = {"lifted": choices.lifted, "seen": choices.seen, "repair": choices.repair}
            record = RecordedRepair(format_version=1, repaired_on=job.key.gpu.name, graph=self._graph_hashes, **found)  # type: ignore[arg-type]
            record.save(self.converted / RecordedRepair.FILE)
        return result, built
