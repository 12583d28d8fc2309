"""The data of `dvc plots show` and `dvc plots diff`. dvc.yaml says how it is drawn."""

from pathlib import Path

from pipeline.files import write_json
from pipeline.report.metrics import Entries
from pipeline.results import FAILED


def write(folder: Path, engines: Entries, stale: bool) -> None:
    errors, latencies = [], []
    for name, entry in engines.items():
        label = name + " (failed)" * (entry.status == FAILED) + " (stale)" * stale
        errors.append({"engine": label + " (CPU)" * (entry.checked_on == "cpu"), "error": entry.error})
        times = {shape: timing.p50_ms for shape, timing in entry.timings.items()}
        latencies += [{"engine": f"{label}, {shape}", "p50_ms": times.get(shape)} for shape in times or ["not timed"]]
    write_json(folder / "error.json", errors)
    write_json(folder / "latency.json", latencies)
