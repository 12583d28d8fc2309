"""Write a Triton model repository of each model's `deploy` engine, and say what is left out."""

import shutil
from pathlib import Path

from pipeline.config.release import Package
from pipeline.console import say
from pipeline.errors import PipelineError
from pipeline.files import write_json
from pipeline.project.layout import Layout, whole
from pipeline.report import metrics, triton, wording
from pipeline.results import FAILED, SKIPPED, UNVERIFIED, EngineMetrics
from pipeline.runtime.manifest import Manifest
from pipeline.stages import command
from pipeline.workflow.key import Key, planned


def run(key: Key, layout: Layout, output: Path) -> None:
    settings, plan = planned(key.settings.package), planned(key.settings.plan)
    deployed = planned(key.settings.served)
    engines = metrics.read_current(layout.metrics, plan)
    absent = {entry.model.replace("/", "-") for entry in engines.values() if settings.target} - deployed.keys()
    left_out = dict.fromkeys(sorted(absent), f"it has no `deploy` engine for the target {settings.target}.")
    packaged = {}
    obstacles = {name: _obstacle(engines[name] if name else None, settings) for name in deployed.values()}
    for served, name in deployed.items():
        parts = [name, *(other for other in obstacles if name and other and whole(other) == whole(name))]
        if blocked := [part for part in parts if obstacles[part]]:  # a model is packaged whole, or not at all
            left_out[served] = " ".join(filter(None, (blocked[0], obstacles[blocked[0]])))
            continue
        entry, folder = engines[str(name)], layout.output("validate", str(name))
        if Manifest.load(folder).hashes != entry.hashes:
            raise PipelineError(f"{folder} is not the engine that was validated. Run `dvc repro`.")
        backend = triton.write(folder, entry.batch_axis if entry.batch_independent else None, output / served, entry)
        packaged[served] = {"engine": name, "status": entry.status, "backend": backend}
        say(f"Packaged {name} ({entry.status}) as {served}, for Triton's {backend} backend.")
    for served, reason in left_out.items():
        say(f"Left out {served}: {reason}")
    write_json(output / "package.json", {"plan": plan, "models": packaged, "left_out": left_out})
    shutil.rmtree(layout.stale_package, ignore_errors=True)


def _obstacle(entry: EngineMetrics | None, settings: Package) -> str | None:
    if entry is None:
        return "it has several engines. Name one as its `deploy`."
    if entry.status == UNVERIFIED and not settings.allow_unverified:
        return f"is unverified. {wording.to_verify(entry)} Or set `package: {{allow_unverified: true}}`."
    return f"is {entry.status}: {entry.reason}" if entry.status in (FAILED, SKIPPED) else None


if __name__ == "__main__":
    command.main("package", __doc__)
