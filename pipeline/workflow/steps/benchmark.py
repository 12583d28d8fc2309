"""Time an engine on the GPU at each `opt` shape, beside its source model where that runs there."""

from __future__ import annotations

import functools
from collections.abc import Callable

from pipeline.config.task_kinds import PARTS
from pipeline.console import say, warn
from pipeline.data import raw
from pipeline.data.interface import Interface
from pipeline.errors import summary
from pipeline.files import write_json
from pipeline.results import VERDICT, BenchmarkResult, JobRate, Verdict
from pipeline.runtime.manifest import Arrays, Manifest
from pipeline.sources.base import Snapshot
from pipeline.speed import benchmark as measuring
from pipeline.speed import whole_job
from pipeline.workflow.job import Job
from pipeline.workflow.stamps import SKIPPED


def run(job: Job) -> None:
    """Write each layer's time to layers.json."""
    name, engine, reference = job.name, job.input("validate"), job.engine_reference()
    if (verdict := Verdict.load(engine / VERDICT)).checked_on != "gpu" or not verdict.ran:
        write_json(job.output / SKIPPED, {"reason": "the engine does not run"})
        return
    half = Manifest.load(engine).precision != "fp32"
    baseline = (
        functools.partial(_source_on_gpu, functools.cache(job.snapshot), half) if job.key.settings.source else None
    )
    timings, layers = measuring.measure(engine, reference, baseline)
    for shape, timing in timings.items():
        beside = f", {timing.speedup:.1f} times as fast as the source model" if timing.speedup else ""
        alone = f", {timing.device_ms:.3f} ms on the GPU" if timing.device_ms else ""
        say(f"{name}: {shape}: {timing.p50_ms:.3f} ms from NumPy{alone}{beside}.")
    write_json(job.output / "layers.json", layers)
    whole = _whole_job(job, reference.interface)
    job.save_result(BenchmarkResult(timings=timings, job=whole) if whole else BenchmarkResult(timings=timings))


def _whole_job(job: Job, interface: Interface) -> JobRate | None:
    """A task of several parts is timed with its last, where the others have been validated."""
    if not (samples := raw.stored(job.input("reference"))):
        return None
    folder = job.input("validate")
    if parts := PARTS.get(interface.task["name"]):
        if folder.name != parts[-1] or not all((folder.parent / str(part) / VERDICT).exists() for part in parts):
            return None
        folder = folder.parent
    if rate := whole_job.measure(folder, samples, interface, job.key.settings.source):
        say(f"{job.name}: {rate}.")
    return rate


def _source_on_gpu(model: Callable[[], Snapshot], half: bool, feed: Arrays) -> Callable[[], None] | None:
    """The comparison is an extra, so a source model that cannot run on this GPU fails nothing."""
    try:
        if run := model().on_gpu(feed, half):
            run()
    except Exception as error:
        warn(f"The source model is not timed, as it does not run on this GPU: {summary(error, 1)}")
        return None
    return run
