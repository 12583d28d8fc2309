"""The data of `dvc plots show` and `dvc plots diff`. dvc.yaml says how it is drawn."""

from pathlib import Path

from pipeline.files import write_json
from pipeline.report.metrics import FAILED, Entries


def write(folder: Path, engines: Entries, stale: bool) -> None:
    errors, latencies = [], []
    for name, entry in engines.items():
        label = name + " (failed)" * (entry["status"] == FAILED) + " (stale)" * stale
        errors.append({"engine": label + " (CPU)" * (entry.get("checked_on") == "cpu"), "error": entry["error"]})
        timings = entry.get("timings") or {"not timed": {"p50_ms": None}}
        latencies += [{"engine": f"{label}, {shape}", "p50_ms": timing["p50_ms"]} for shape, timing in timings.items()]
    write_json(folder / "error.json", errors)
    write_json(folder / "latency.json", latencies)
