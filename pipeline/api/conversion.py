"""Run the workflow for one engine in this process, and take each step that is unchanged from the cache."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from pipeline import paths, sources
from pipeline.api import step_cache
from pipeline.api.request import NAME, Request
from pipeline.api.step_cache import StepCache
from pipeline.config import locations
from pipeline.config.engine import EngineSettings
from pipeline.console import is_verbose, say, warn
from pipeline.dependencies.finder import Dependencies, Finder
from pipeline.dependencies.memo import Memo
from pipeline.errors import PipelineError
from pipeline.files import absolute, hash_file, hash_json, read_json_object, visible_files
from pipeline.results import FAILED, VERDICT, Verdict
from pipeline.user import code, seeds
from pipeline.workflow import running, stamps, traced
from pipeline.workflow.declarations import Goal, Uses
from pipeline.workflow.host import Host
from pipeline.workflow.key import JobId, Key
from pipeline.workflow.planning import Planner
from pipeline.workflow.workspace import Objects, RawSamples, Workspace

_GRAPH = "model.onnx"


@dataclass(frozen=True)
class Converted:
    folder: Path  # inside the scratch folder
    verdict: Verdict
    graph: Path | None  # in the cache


def convert(request: Request, scratch: Path, reuse: bool = True) -> Converted:
    """`scratch` is an empty folder. Without `reuse`, every step runs, and the user's cache is left as it is."""
    most_bytes, cache = step_cache.limit(), StepCache(None if reuse else scratch / "cache")
    workspace = _Call(request, scratch, cache)
    variables = set(os.environ)
    try:
        return workspace.convert()
    finally:
        for name in os.environ.keys() - variables:  # as PyTorch notes its temporary folder there
            del os.environ[name]
        cache.prune(most_bytes, kept=workspace.graph_entries())


def refuse_what_cannot_be_built(engine: EngineSettings, host: Host) -> None:
    if refusal := host.refusal(engine):
        raise refusal
    if obstacle := host.obstacle(engine, engine.precision, engine.repairs_engines):
        raise PipelineError(f"The engine cannot be built here: {obstacle}.")


class _Call(Workspace):
    replan = "Run this again."
    own_process = False

    def __init__(self, request: Request, scratch: Path, cache: StepCache) -> None:
        self.root, self.objects = Path.cwd(), Objects(request.model_object, None, request.functions)
        self._request, self._scratch, self._cache, self._memo = request, scratch, cache, Memo.in_user_cache()
        self._plan: dict[JobId, Key] = {}
        self._entries: dict[str, Path] = {}  # each of these is by stage
        self._digests: dict[str, str] = {}
        self._samples_hash = ""
        self._read: traced.States | None = {}  # by the model's code; None where that code cannot be fingerprinted

    @property
    def memo(self) -> Memo:
        return self._memo

    def output(self, stage: str, name: str) -> Path:
        return self._scratch / stage

    def draft(self, job: str) -> Path:
        return self._scratch / "draft"

    def recorded(self, stage: str, name: str) -> Key | None:
        return self._plan.get((stage, name))

    def digest(self, stage: str, name: str) -> str:
        return self._digests[stage]

    def convert(self) -> Converted:
        self._plan = self._make_plan()
        self._spool_samples()
        for key in running.in_order(self._plan, [("validate", NAME)]):
            self._update(key)
        for stage in ("precision", "validate"):  # which checks the files that the caller gets
            self._fetch(stage)
        folder, graphs = self.output("validate", NAME), (f"{stamps.REPAIRED}/{_GRAPH}", _GRAPH)
        graph = next((file for e in self.graph_entries() for name in graphs if (file := e / name).is_file()), None)
        return Converted(folder, Verdict.load(folder / VERDICT), graph)

    def graph_entries(self) -> list[Path]:
        return [self._entries[stage] for stage in ("validate", "precision") if stage in self._entries]

    def _make_plan(self) -> dict[JobId, Key]:
        """Refuse before any work what this machine cannot build."""
        request, host = self._request, Host(self.memo)
        planner, finder = Planner(self, host), Finder(self.memo, host.libraries)
        engine = planner.chosen(NAME, request.engine)
        refuse_what_cannot_be_built(engine, host)
        request.check_files()

        def uses(found: Dependencies) -> Uses:
            return Uses(finder.digests(found), frozenset(found.libraries))

        model_code = uses(finder.of_model(request.model, request.in_memory))
        engine_code = uses(finder.of_tolerances(engine.tolerances, request.in_memory)), uses(finder.of_build(engine))
        goal = Goal(host, request.model, model_code, engine, *engine_code, exports=paths.named(engine.path).uses_onnx)
        if refusal := planner.lacking_quantizer(NAME, goal):
            raise refusal
        self.memo.save()
        # The files are hashed as they are now, and a module may have been imported before its last edit.
        imported = set(map(code.module_file, list(sys.modules.values())))
        if request.model_object is not None or any(absolute(self.root / file) in imported for file in model_code.files):
            self._read = None
        return {(key.stage, key.name): key for per in ("model", "engine") for key in planner.keys(per, NAME, goal)}

    def _spool_samples(self) -> None:
        """Only its samples tell what an iterable or a function gives."""
        model, samples = self._request.model, self._request.samples
        if isinstance(samples, RawSamples):
            self.objects.samples = samples
            self._samples_hash = hash_json([(file.name, hash_file(file)) for file in visible_files(samples.folder)])
            return
        function = model.data if samples is None and locations.function(model.data or "") else None
        if samples is None and not function:
            return
        from pipeline.data.feeds import Dataset

        if function:
            sources.named(model.framework).framework()  # so that it is seeded
        with seeds.kept(), code.project_context(self.root, [model.source, function] if function else []):
            seeds.seed()
            if callable(samples) and not hasattr(samples, "__iter__"):
                with code.blaming("The function that gives the samples"):
                    samples = samples()
            spooled = Dataset.spool(model, code.call(function, {}) if function else samples, self._scratch / "samples")
        self.objects.samples = spooled
        self._samples_hash = hash_json([(f.names, f.values, hash_file(f.file)) for f in spooled.spooled or ()])

    def _address(self, key: Key) -> str | None:
        """Hash all that a job depends on. None stands for a job that runs code which no hash covers."""
        settings, functions = key.settings, map(locations.function, key.settings.user_code())
        model = self._request.model
        has_code = self.objects.model is not None or locations.function(model.source)
        runs_code = has_code and settings.source and sources.named(model.framework).snapshot_needs_code
        # The weights that a function or an object holds are known only once they are saved.
        if (key.stage == "save" and has_code) or (runs_code and self._read is None):
            return None
        if any(
            str(f) not in (model.source, model.data) and not f.module.startswith("pipeline.") for f in functions if f
        ):
            return None
        inputs = stamps.input_digests(key, self)
        return hash_json([key.digest, inputs, settings.data and self._samples_hash, runs_code and self._read])

    def _update(self, key: Key) -> None:
        entry = (address := self._address(key)) and self._cache.entry(key.stage, address)
        shows_log = key.stage == "build" and is_verbose()
        if entry and not shows_log and (files := self._cache.look_up(entry)):
            self._entries[key.stage], self._digests[key.stage] = entry, hash_json(files)
            if not key.skip:
                say(f"{key.stage}: unchanged, and taken from the cache.")
            record = "reference.json" if key.stage == "cases" else f"{key.stage}.json"
            for text in read_json_object(entry / record).get("warnings", ()):
                warn(text)
        else:
            self._run(key)

    def _fetch(self, stage: str) -> None:
        folder = self.output(stage, NAME)
        if not folder.exists() and not self._cache.fetch(self._entries[stage], folder):
            self._run(self._plan[stage, NAME])

    def _run(self, key: Key) -> None:
        for stage, _ in key.reads():
            self._fetch(stage)
        if source := key.settings.source:
            sources.named(source.framework).framework()  # so that its state is kept too
        is_traced = key.stage == "save" and self._read is not None and locations.function(self._request.model.source)
        with seeds.kept():
            trace = running.run(key, self, self._read if is_traced else None)
        if trace and (trace.unseen or trace.hub_branches):
            self._read = None
        folder, address = self.output(key.stage, key.name), self._address(key)
        digest = self._digests[key.stage] = hash_json(stamps.files_of(folder))
        # A failure may be the machine's, as when its GPU is full, so the next call tries again.
        if read_json_object(folder / VERDICT).get("status") == FAILED:
            address = None
        if address or key.stage == "precision" or (folder / stamps.REPAIRED).exists():  # for `Result.graph`
            self._entries[key.stage] = self._cache.entry(key.stage, address or digest)
            self._cache.store(folder, self._entries[key.stage])
