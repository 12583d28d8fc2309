"""Time an engine on the GPU at each shape that it is tuned for, beside its source model where that runs there."""

from collections.abc import Callable
from typing import Any

from pipeline.checks import benchmark
from pipeline.console import say, warn
from pipeline.errors import summary
from pipeline.files import read_json, write_json
from pipeline.runtime.manifest import Arrays
from pipeline.stages import command, snapshot
from pipeline.stages.job import SKIPPED, Job

_SLOWEST = 5


def run(job: Job) -> None:
    verdict = read_json(job.input("validate") / "verdict.json")
    if verdict["checked_on"] != "gpu" or not verdict["ran"]:
        write_json(job.output / SKIPPED, {"reason": "the engine does not run"})
        return
    rival = _rival(job) if "source" in job.key.settings else None
    timings, layers = benchmark.measure(job.input("build"), job.engine_reference(), rival)
    for shape, timing in timings.items():
        slowest = sorted(layers[shape].items(), key=lambda layer: -layer[1])[:_SLOWEST]
        timing["slowest_layers"] = [{"name": name, "ms": milliseconds} for name, milliseconds in slowest]
        beside = f", {timing['speedup']:.1f} times as fast as PyTorch" if "speedup" in timing else ""
        alone = f", {timing['device_ms']:.3f} ms on the GPU" if "device_ms" in timing else ""
        say(f"{job.name}: {shape}: {timing['p50_ms']:.3f} ms from NumPy{alone}{beside}.")
    write_json(job.output / "benchmark.json", {"timings": timings})
    write_json(job.output / "layers.json", layers)


def _rival(job: Job) -> benchmark.Rival:
    """The comparison is a courtesy, so a source model that cannot run on this GPU fails nothing."""
    snapshots: list[Any] = []

    def prepare(feed: Arrays) -> Callable[[], None] | None:
        try:
            if not snapshots:
                snapshots.append(snapshot.of(job))
            once: Callable[[], None] | None = snapshots[0].on_gpu(feed, half=job.key.settings["precision"] != "fp32")
            if once:
                once()
        except Exception as error:
            warn(f"The source model is not timed, as it does not run on this GPU: {summary(error, 1)}")
            return None
        return once

    return prepare


if __name__ == "__main__":
    command.main("benchmark", __doc__)
