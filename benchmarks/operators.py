"""The operator table in docs/operators.md, from the conformance files. `python -m benchmarks.table` writes it."""

from collections import Counter
from pathlib import Path

from pipeline.files import read_json

RESULTS = Path(__file__).with_name("conformance.json")
TENSORRT_RESULTS = RESULTS.with_stem("conformance_tensorrt")
EXPANDED = "(expanded)"
_OUTCOMES = ("right", "refused", "wrong")


def table(results: Path) -> str:
    record = read_json(results)
    counts: dict[str, Counter[str]] = {}
    for operator, outcome, _ in record["tests"].values():
        counts.setdefault(operator, Counter())[outcome] += 1
    total = sum(counts.values(), Counter[str]())
    whole = {o: sorted(name for name, own in counts.items() if set(own) == {o}) for o in ("right", "refused")}
    mixed = sorted(counts.keys() - {*whole["right"], *whole["refused"]})
    wrong = [(name, why) for name, (_, outcome, why) in record["tests"].items() if outcome == "wrong"]
    return "\n".join(
        [
            f"Of {total.total()} tests in ONNX {record['onnx']}, with {record['backend']} on {record['gpu']}: "
            + ", ".join(f"**{total[outcome]} {outcome}**" for outcome in _OUTCOMES)
            + ".",
            "",
            "| Operator | Right | Refused | Wrong |",
            "| --- | --- | --- | --- |",
            *(f"| {name} | {' | '.join(str(counts[name][o] or '') for o in _OUTCOMES)} |" for name in mixed),
            "",
            f"**Right in every test:** {', '.join(whole['right'])}.",
            "",
            f"**Refused in every test:** {', '.join(whole['refused'])}.",
            "",
            "| Wrong test | What came out |",
            "| --- | --- |",
            *(f"| `{name.removeprefix('test_')}` | {why} |" for name, why in wrong),
        ]
    )
