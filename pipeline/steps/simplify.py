"""Simplify the exported graph, and check both against the source model across the range."""

from pathlib import Path

from pipeline.checks import graphs
from pipeline.console import say, warn
from pipeline.data.store import Reference
from pipeline.errors import summary
from pipeline.graph import files, known_issues
from pipeline.graph import simplify as simplifier
from pipeline.results import SimplifyResult

_NAMED_TENSORS = 5


def simplify(name: str, exported: Path, reference: Reference, folder: Path) -> SimplifyResult:
    """Write model.onnx. Where onnxsim fails or changes the results, the graph is kept as it was exported."""
    target = folder / files.MODEL
    before = graphs.check_export(exported, reference)
    try:
        narrowed = _write(exported, target, with_onnxsim=True)
        after = graphs.check(target, reference)
        fault = graphs.regression(before, after)
    except Exception as error:
        fault = summary(error, 2)
    warnings = []
    if fault:
        narrowed = _write(exported, target, with_onnxsim=False)
        after = graphs.check(target, reference)
        if not graphs.regression(before, after):
            warnings.append(f"onnxsim failed on this graph, which is built as exported instead: {fault}")
    if narrowed:
        names = ", ".join(narrowed[:_NAMED_TENSORS]) + (", …" if len(narrowed) > _NAMED_TENSORS else "")
        warnings.append(f"TensorRT has no float64, so {len(narrowed)} tensors are narrowed to float32: {names}.")
    simplified = files.load(target)
    warnings += known_issues.find(simplified)
    for text in warnings:
        warn(text)
    errors = {"export": before.error if before else None, "simplify": after.error if after else None}
    say(f"{name}: {len(files.load(exported).graph)} nodes became {len(simplified.graph)}.")
    return SimplifyResult(errors=errors, warnings=warnings)


def _write(source: Path, target: Path, with_onnxsim: bool) -> list[str]:
    model = files.load(source)
    narrowed = simplifier.prepare(model)
    files.save(simplifier.simplified(model) if with_onnxsim else model, target)
    return narrowed
