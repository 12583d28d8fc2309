"""Export the saved model to ONNX."""

from __future__ import annotations

from pipeline.checks import soundness
from pipeline.console import say, warn
from pipeline.data import guards, store
from pipeline.data.interface import Interface
from pipeline.graph import canonical, files, lint
from pipeline.results import ExportResult
from pipeline.user import code
from pipeline.workflow.job import Job
from pipeline.workflow.key import planned


def run(job: Job) -> None:
    """Write model.onnx."""
    model, saved, settings = job.snapshot(), job.input("save"), planned(job.key.settings.export)
    interface, example = Interface.load(saved), store.load_arrays(saved / store.EXAMPLE)
    with code.blaming("The export"):
        graph, exporter = model.export(example, settings)
    lint.refuse_training_mode(graph)
    canonical.conform(graph, interface.inputs, interface.outputs)
    files.save(graph, job.output / files.MODEL)
    guards.save(job.output, soundness.check(graph, job.output / files.MODEL, model.run, example, interface))
    result = ExportResult(exporter=exporter, opset=graph.opset_imports.get(""), warnings=graph.meta.get("warnings", []))
    for text in result.warnings:
        warn(text)
    say(
        f"{job.name}: {len(graph.graph)} nodes at opset {result.opset}"
        + ("." if exporter == "none" else f", by {exporter}.")
    )
    job.save_result(result)
