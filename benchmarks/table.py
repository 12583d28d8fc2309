"""Write the tables of the JSON files here into the docs: python -m benchmarks.table"""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import chart, operators
from pipeline.files import read_json

RESULTS = Path(__file__).with_name("results.json")
PREDICTIONS = Path(__file__).with_name("prediction.json")
JOBS = Path(__file__).with_name("jobs.json")
TRAINED, QUANTIZED = Path(__file__).with_name("trained.json"), Path(__file__).with_name("quantized.json")
ZOO = Path(__file__).with_name("zoo.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
START, END = "<!-- results -->\n", "<!-- end of results -->\n"
PEERS = (
    ("device", "torch-compile"),
    ("device", "tensorrt-default"),
    ("host", "polygraphy"),
    ("concurrent", "unbatched"),
    ("mixed", "buckets"),
    ("device", "raw-graph"),
    ("stream", "floor"),
)
_SHARED = ("torch-compile", "tensorrt-default", "polygraphy")  # these run the model, and so stand against any engine


def ratios(times: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A peer that was timed in several ways gets its best time."""
    rows = []
    for (measure, peer), entry in itertools.product(PEERS, times):
        alike = [other for other in times if (other["model"], other["batch"]) == (entry["model"], entry["batch"])]
        theirs = [other["ms"][peer] for other in (alike if peer in _SHARED else [entry]) if peer in other["ms"]]
        if theirs and (ours := entry["ms"].get(measure)):
            about = {key: entry[key] for key in ("model", "batch", "backend", "precision", "engine")}
            figures = {"ms": ours, "peer_ms": min(theirs), "ratio": round(min(theirs) / ours, 3)}
            rows.append({**about, "measure": measure, "peer": peer, **figures})
    return rows


def _table(head: list[str], rows: Iterable[Iterable[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [head, ["---"] * len(head), *rows])


def render(results: dict[str, Any]) -> str:
    times = results["times"]
    keys = "measure", "peer", "model", "batch", "engine", "backend", "precision"
    rows = [
        (*(row[key] for key in keys), f"{row['ms']:.3f}", f"{row['peer_ms']:.3f}", f"{row['ratio']:.2f}")
        for row in results["ratios"]
    ]
    threads = [
        (entry["model"], way, round(1e3 / entry["ms"][who]), entry["p99_ms"][who], f"{entry['lone_ms'][who]:.3f}")
        for entry in times
        if "p99_ms" in entry
        for who, way in (("unbatched", "The engine"), ("concurrent", "A `Batcher`"))
    ]
    ways = {"unpadded": "`pad=False`", "mixed": "The default", "buckets": "`Buckets`"}
    mixed = [(way, f"{entry['ms'][who]:.3f}") for entry in times for who, way in ways.items() if who in entry["ms"]]
    modes = [(e["model"], e["batch"], e["mode"], f"{e['ms']['torch-compile']:.3f}") for e in times if "mode" in e]
    trials = {entry["engine"]: entry["tuning"] for entry in times if "tuning" in entry}
    tuning = [
        (name, trial["candidate"], trial["device_ms"] or "", trial["outcome"].partition(":")[0])
        for name in trials
        for trial in trials[name]
    ]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return "\n".join(
        [
            f"{results['gpu']}; {versions}.\n",
            _table([*map(str.capitalize, keys), "Ours, ms", "Peer, ms", "Ratio"], rows),
            "### Concurrent callers\n",
            _table(["Model", "32 threads call", "Samples/s", "p99, ms", "A lone caller, ms"], threads),
            "### Mixed sequence lengths\n",
            _table(["BERT-base at batch 1, ten lengths mixed", "ms per call"], mixed),
            "### The modes of `torch.compile`\n",
            _table(["Model", "Batch", "Mode", "ms"], modes),
            "### Start-up\n",
            "Each start is a new process. A cold one has an empty [kernel cache](runtime.md#kernel-cache).\n",
            _table(["ResNet-50, `load` to the first result", "Seconds"], results["resnet50_start_s"].items()),
            "### What `tune` gains\n",
            _table(["Engine", "`tune` candidate", "Mean ms", "Outcome"], tuning),
        ]
    )


def render_predictions(results: dict[str, Any]) -> str:
    def cell(outcome: dict[str, Any] | None) -> str:
        if outcome is None:
            return "does not build"
        text = "not finite" if outcome["error"] is None else f"{outcome['error']:g}"
        return text if outcome["passes"] else f"**{text}**"

    rows = [
        (name, f"{found['share']:.1%}", found["limit"], cell(found["cpu"]), cell(found.get("gpu")))
        for name, found in results["engines"].items()
    ]
    head = ["Model", "FLOPs in low precision", "Tolerance", "CPU check", "Engine"]
    return f"{results['gpu']}; {results['backend']}.\n\n{_table(head, rows)}"


def render_zoo(results: dict[str, Any]) -> str:
    def ran_on(row: dict[str, Any]) -> str:
        versions = (f"{name} {version}" for name, version in row.get("toolchain", {}).items() if "tensorrt" in name)
        return ", ".join([*versions, *filter(None, [row.get("gpu")])])

    rows = [
        (
            f"`{name}`",
            row["library"],
            row["status"],
            row.get("error") or "",
            ran_on(row),
            ", ".join(row.get("rewrites", ())),
        )
        for name, row in results.items()
    ]
    return _table(["Model", "From", "Result", "Error", "Backend and GPU", "Rewritten"], rows)


def render_trained(results: dict[str, Any]) -> str:
    def cells(name: str, row: dict[str, Any]) -> tuple[Any, ...]:
        status = row["status"] + f", and {row.get('dvc_repro')} in a project" * ("dvc_repro" in row)
        shares = (f"{row[key]:.1%}" for key in ("agreement", "share"))
        return f"`{name}`", row["task"] or "", status, f"{row['error']:.2g}", *shares, row["seconds"]

    machines = {f"{row['gpu']}; tensorrt_rtx {row['toolchain']['tensorrt_rtx']}." for row in results.values()}
    head = ["Model", "Task", "Result", "Error", "Same answers", "FLOPs in fp16", "Seconds"]
    return f"{' '.join(sorted(machines))}\n\n{_table(head, itertools.starmap(cells, results.items()))}"


def render_quantized(results: dict[str, Any]) -> str:
    def cells(model: str, precision: str, row: dict[str, Any]) -> tuple[Any, ...]:
        error, share = f"{row['error']:.2g}", row["low_precision_share"]
        ran_on = f"{row['gpu']}, {row['ms']:.2f} ms" if row["gpu"] else "The CPU check"
        error = f"**{error}**" if row["status"] == "failed" else error
        return f"`{model.partition('/')[2]}`", precision, f"{share:.0%}" if share else "", row["score"], error, ran_on

    rows = [cells(model, *pair) for model, runs in results.items() for run in runs.values() for pair in run.items()]
    return _table(["Model", "Precision", "FLOPs in that", "Score", "Error", "Ran on"], rows)


def render_jobs(results: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> tuple[Any, ...]:
        limits = row.get("limits")
        share = f"{row['share_of_limit']:.0%} of the {min(limits, key=limits.get)}" if limits else ""
        rates = (f"{row[side]:,.{0 if row[side] >= 100 else 1}f}" for side in ("ours", "theirs"))
        return f"`{row['job']}`", row["peer"], *rates, f"{row['ratio']:.2f}", share, row.get("start_s", "")

    about = dict(results["machine"])
    machine = f"{about.pop('gpu')} and {about.pop('cores')} cores; {', '.join(f'{k} {v}' for k, v in about.items())}."
    head = ["Job", "Peer", "Ours", "Theirs", "Ratio", "Share of the limit", "Start, s"]
    return f"{machine}\n\n{_table(head, map(cells, results['jobs']))}"


def _with_tables(page: Path, *tables: str) -> str:
    """Put each table between the next pair of markers."""
    before, *sections = page.read_text(encoding="utf-8").split(START)
    return before + "".join(START + t + END + s.partition(END)[2] for t, s in zip(tables, sections, strict=True))


def updated_page() -> str:
    return _with_tables(PAGE, render(read_json(RESULTS)))


def updated_pages() -> dict[Path, str]:
    others = {
        "precision.md": [render_quantized(read_json(QUANTIZED)), render_predictions(read_json(PREDICTIONS))],
        "architectures.md": [render_trained(read_json(TRAINED)), render_zoo(read_json(ZOO))],
        "serving.md": [render_jobs(read_json(JOBS))],
        "operators.md": [operators.table(file) + "\n" for file in (operators.RESULTS, operators.TENSORRT_RESULTS)],
    }
    pages = {PAGE.with_name(name): tables for name, tables in others.items()}
    drawn = {PAGE.with_name("ratios.svg"): chart.render(read_json(RESULTS))}
    return {PAGE: updated_page(), **drawn} | {page: _with_tables(page, *tables) for page, tables in pages.items()}


if __name__ == "__main__":
    for path, content in updated_pages().items():
        path.write_text(content, encoding="utf-8")
