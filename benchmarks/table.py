"""Write the tables of the JSON files here into the docs: python -m benchmarks.table"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import operators
from pipeline.files import read_json

RESULTS = Path(__file__).with_name("results.json")
PREDICTIONS = Path(__file__).with_name("prediction.json")
ZOO = Path(__file__).with_name("zoo.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
START, END = "<!-- results -->\n", "<!-- end of results -->\n"
PEERS = (("host", "polygraphy"), ("device", "torch-compile"), ("device", "raw-graph"), ("stream", "floor"))


def best_ms(entry: dict[str, Any], who: str) -> float:
    """`torch.compile` is also timed while its memory format is chosen, and is often quicker there."""
    return float(min([entry["ms"][who], *(entry["torch_formats_ms"] if who == "torch-compile" else ())]))


def ratios(times: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {
            "model": entry["model"],
            "batch": entry["batch"],
            "measure": measure,
            "peer": peer,
            "ratio": round(best_ms(entry, peer) / best_ms(entry, measure), 3),
        }
        for entry in times
        for measure, peer in PEERS
    ]


def _table(head: list[str], rows: Iterable[Iterable[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [head, ["---"] * len(head), *rows])


def render(results: dict[str, Any]) -> str:
    times = {(entry["model"], entry["batch"]): entry for entry in results["times"]}
    rows = [
        (
            r["measure"],
            r["peer"],
            r["model"],
            r["batch"],
            *(f"{best_ms(times[r['model'], r['batch']], who):.3f}" for who in (r["measure"], r["peer"])),
            f"{r['ratio']:.2f}",
        )
        for r in sorted(
            results["ratios"], key=lambda r: (r["measure"] != "host", r["measure"], r["peer"] == "raw-graph")
        )
    ]
    tuning = [
        (name, trial["candidate"], trial["device_ms"] or "", trial["outcome"])
        for name, trials in results["tuning"].items()
        for trial in trials
    ]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return "\n".join(
        [
            f"{results['gpu']}; {versions}.\n",
            _table(["Measure", "Peer", "Model", "Batch", "Ours, ms", "Peer, ms", "Ratio"], rows),
            "### Start-up\n",
            "Each start is a new process. A cold one has an empty [kernel cache](runtime.md#kernel-cache).\n",
            _table(["ResNet-50, `load` to the first result", "Seconds"], results["resnet50_start_s"].items()),
            "### Mixed sequence lengths\n",
            "The rows are `graphs=False`, the default, and [`Buckets`](runtime.md#shapes-and-cuda-graphs).\n",
            _table(["BERT-base at batch 1, ten lengths mixed", "ms per call"], results["mixed_lengths_ms"].items()),
            "### What `tune` gains\n",
            _table(["Model", "`tune` candidate", "Mean ms", "Outcome"], tuning),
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


def _with_tables(page: Path, *tables: str) -> str:
    """Put each table between the next pair of markers."""
    before, *sections = page.read_text(encoding="utf-8").split(START)
    return before + "".join(START + t + END + s.partition(END)[2] for t, s in zip(tables, sections, strict=True))


def updated_page() -> str:
    return _with_tables(PAGE, render(read_json(RESULTS)))


def updated_pages() -> dict[Path, str]:
    others = {
        "precision.md": [render_predictions(read_json(PREDICTIONS))],
        "architectures.md": [render_zoo(read_json(ZOO))],
        "operators.md": [operators.table(file) + "\n" for file in (operators.RESULTS, operators.TENSORRT_RESULTS)],
    }
    pages = {PAGE.with_name(name): tables for name, tables in others.items()}
    return {PAGE: updated_page()} | {page: _with_tables(page, *tables) for page, tables in pages.items()}


if __name__ == "__main__":
    for path, content in updated_pages().items():
        path.write_text(content, encoding="utf-8")
