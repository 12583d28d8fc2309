"""Simplify the exported graph, and check both against the source model across the range."""

from pathlib import Path

from pipeline.checks import graphs
from pipeline.console import say, warn
from pipeline.data.store import Reference
from pipeline.errors import summary
from pipeline.files import write_json
from pipeline.graph import doubts, files, simplify
from pipeline.stages import command
from pipeline.stages.job import Job

_NAMED_TENSORS = 5


def run(job: Job) -> None:
    reference = Reference(job.input("reference"))
    exported, target = job.input("export") / files.MODEL, job.output / files.MODEL
    before = graphs.check_export(exported, reference)
    try:
        narrowed = _write(exported, target, with_onnxsim=True)
        after = graphs.check(target, reference)
        fault = graphs.harm(before, after)
    except Exception as error:
        fault = summary(error, 2)
    warnings = []
    if fault:
        narrowed = _write(exported, target, with_onnxsim=False)
        after = graphs.check(target, reference)
        if not graphs.harm(before, after):
            warnings.append(f"onnxsim failed on this graph, which is built as exported instead: {fault}")
    if narrowed:
        names = ", ".join(narrowed[:_NAMED_TENSORS]) + (", …" if len(narrowed) > _NAMED_TENSORS else "")
        warnings.append(f"TensorRT has no float64, so {len(narrowed)} tensors are narrowed to float32: {names}.")
    simplified = files.load(target)
    warnings += doubts.find(simplified)
    for text in warnings:
        warn(text)
    errors = {"export": before and before.error, "simplify": after and after.error}
    write_json(job.output / "simplify.json", {"errors": errors, "warnings": warnings})
    say(f"{job.name}: {len(files.load(exported).graph)} nodes became {len(simplified.graph)}.")


def _write(source: Path, target: Path, with_onnxsim: bool) -> list[str]:
    model = files.load(source)
    narrowed = simplify.prepare(model)
    files.save(simplify.simplified(model) if with_onnxsim else model, target)
    return narrowed


if __name__ == "__main__":
    command.main("simplify", __doc__)
