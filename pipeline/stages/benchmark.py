"""Time an engine on the GPU at each shape that it is tuned for."""

from pipeline.checks import benchmark
from pipeline.console import say
from pipeline.files import read_json, write_json
from pipeline.stages import command
from pipeline.stages.job import SKIPPED, Job


def run(job: Job) -> None:
    verdict = read_json(job.input("validate") / "verdict.json")
    if verdict["checked_on"] != "gpu" or not verdict["ran"]:
        write_json(job.output / SKIPPED, {"reason": "the engine does not run"})
        return
    result = benchmark.measure(job.input("build"), job.engine_reference())
    write_json(job.output / "benchmark.json", result)
    for shape, timing in result["timings"].items():
        say(
            f"{job.name}: {shape}: {timing['p50_ms']:.3f} ms from NumPy to NumPy, "
            f"{timing['device_ms']:.3f} ms on the GPU."
        )


if __name__ == "__main__":
    command.main("benchmark", __doc__)
