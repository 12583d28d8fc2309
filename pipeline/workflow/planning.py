"""Make the key of each job: what its step declares, with the versions and the GPU of this machine.

Where the workspace has an earlier plan, a key keeps what this machine lacks, so that another's outputs stay current.
"""

from __future__ import annotations

from dataclasses import replace

from pipeline import backends, paths, registry, sources
from pipeline.config.build import BuildSettings
from pipeline.config.engine import EngineSettings
from pipeline.config.precision import QUANTIZED
from pipeline.data.folders import JPEG_DECODER
from pipeline.errors import BadSetting, install_extra
from pipeline.workflow import revisions, support, traced
from pipeline.workflow.declarations import QUANTIZERS, STEPS, Goal, Uses
from pipeline.workflow.host import Host
from pipeline.workflow.job_settings import JobSettings
from pipeline.workflow.key import Key
from pipeline.workflow.workspace import Workspace

_NEVER_FROZEN = ("validate", "benchmark")


class Planner:
    def __init__(self, workspace: Workspace, host: Host) -> None:
        self._workspace, self.host = workspace, host

    def keys(self, per: str, name: str, goal: Goal) -> list[Key]:
        """Return the keys of the steps that run once per model, or once per engine, in order."""
        return [self._of_step(stage, name, goal) for stage, step in STEPS.items() if step.per == per]

    def chosen(self, name: str, wanted: EngineSettings) -> EngineSettings:
        """Resolve `backend: auto` and `repair: auto`."""
        return self.host.with_repair(self._with_backend(name, wanted))

    def lacking_quantizer(self, name: str, goal: Goal) -> BadSetting | None:
        """Return the fault in asking for int8 or fp8, where neither this machine nor an earlier plan can calibrate."""
        if goal.engine.precision not in QUANTIZED or not paths.named(goal.engine.path).uses_onnx:
            return None
        if self._of_step("precision", name, goal).libraries.keys() >= set(QUANTIZERS) or self._is_quantized(goal):
            return None
        problem = f"{goal.engine.precision} needs ModelOpt, on Python 3.11 to 3.14, for its calibration."
        return BadSetting(("precision",), f"{problem} {install_extra('quantize')}")

    def _is_quantized(self, goal: Goal) -> bool:
        source, file = sources.named(goal.model.framework), self._workspace.root / goal.model.source
        if self._workspace.objects.model is None and file.is_file():
            return self.host.memo.of_file("quantized", file, source.may_be_quantized)
        return source.may_be_quantized(self._workspace.objects.model)

    def _of_step(self, stage: str, name: str, goal: Goal) -> Key:
        declared = STEPS[stage].needs
        assert declared
        if isinstance(needs := declared(goal), str):
            return Key(stage, name, goal.engine.model, skip=needs)
        key, build = self.key(stage, name, goal.engine.model, needs.settings, needs.uses), needs.settings.build
        if needs.runs_the_engine:
            return replace(key, gpu=self.host.gpu)
        if not build:
            return key
        if (module := backends.named(build.backend).module) not in key.libraries:
            return self._built_elsewhere(key, build)
        why_gpu = paths.named(build.path).why_gpu(build, goal.engine.precision, key.libraries[module])
        return self._on_gpu(key) if why_gpu or needs.settings.conversion else key

    def _with_backend(self, name: str, wanted: EngineSettings) -> EngineSettings:
        """The recorded choice stays when frozen, or where this machine could not build."""
        recorded = self._workspace.recorded("build", name)
        engine = self.host.with_backend(wanted)
        if wanted.backend != registry.AUTO or not recorded or not recorded.settings.build:
            return engine
        unable = self.host.obstacle(engine, engine.precision) or support.refusal(engine, engine.backend, None)
        if self._keeps_build(recorded) or unable:
            return self.host.with_backend(wanted.model_copy(update={"backend": recorded.settings.build.backend}))
        return engine

    def _keeps_build(self, recorded: Key) -> bool:
        """A frozen machine keeps a recorded build, unless it has a GPU on which that engine could never run."""
        build, gpu = recorded.settings.build, self.host.gpu
        if not (self.host.frozen and build and gpu):
            return self.host.frozen
        backend = backends.named(build.backend)
        if backend.module not in recorded.libraries:  # another interpreter has it
            return True
        was_built = bool(recorded.libraries[backend.module])  # a workstation may have this GPU, and not the backend
        return was_built and self.host.can_run(backend.name) and (backend.portable or recorded.gpu == gpu)

    def _built_elsewhere(self, key: Key, settings: BuildSettings) -> Key:
        """Complete the key of a build in another interpreter, which converts differently with a GPU and without."""
        version, gpu = paths.named(settings.path).external_version(settings, self.host), self.host.gpu
        recorded = self._workspace.recorded(key.stage, key.name)
        if recorded and recorded.settings.tensorflow and (self.host.frozen or not version):
            version, gpu = recorded.settings.tensorflow, recorded.gpu
        return replace(key.with_settings(tensorflow=version), gpu=gpu)

    def _on_gpu(self, key: Key) -> Key:
        """Tie a key to this machine's GPU, or with none to the one that last ran the job."""
        recorded = self._workspace.recorded(key.stage, key.name)
        return replace(key, gpu=self.host.gpu or (recorded.gpu if recorded else None))

    def key(self, stage: str, name: str, model: str | None, settings: JobSettings, uses: Uses) -> Key:
        code = {module: revisions.of(module) for module in (STEPS[stage].work, *uses.code)}
        key = Key(stage, name, model, None, settings, uses.files, code, self._versions(stage, name, uses))
        # The last job of a target's engine stands for those before it, and so has their reads.
        recorded = self._workspace.recorded(stage, name) if settings.user_code() or stage == "benchmark" else None
        return replace(key, traced=self.traced_now(recorded)) if recorded and recorded.traced else key

    def traced_now(self, recorded: Key) -> traced.States:
        if self.host.frozen and recorded.stage != "validate":
            return recorded.traced
        return traced.now(recorded.traced, self._workspace)

    def _versions(self, stage: str, name: str, uses: Uses) -> dict[str, str | None]:
        """Return the installed versions; or the recorded ones, when frozen or where one of those is missing here."""
        installed = {library: self.host.version(library) for library in sorted(uses.libraries | uses.imported)}
        recorded = self._workspace.recorded(stage, name)
        known = {lib: v for lib, v in (recorded.libraries if recorded else {}).items() if v and lib in installed}
        known.pop(JPEG_DECODER, None)  # without it, images are decoded on the CPU
        frozen = self.host.frozen and stage not in _NEVER_FROZEN
        if frozen and recorded and stage == "build" and not self._keeps_build(recorded):
            known = {library: version for library, version in known.items() if not installed[library]}
        if recorded and (frozen or any(not installed[library] for library in known)):
            return {lib: known.get(lib, v) for lib, v in installed.items() if lib in known or lib in uses.libraries}
        # An import that nothing provides may be optional, or never reached.
        return {library: version for library, version in installed.items() if version or library in uses.libraries}
