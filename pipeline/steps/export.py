"""Export the saved model to ONNX."""

from __future__ import annotations

from pathlib import Path

from pipeline.config.model import ExportSettings
from pipeline.console import say, warn
from pipeline.data import store
from pipeline.data.interface import Interface
from pipeline.graph import canonical, files, lint
from pipeline.results import ExportResult
from pipeline.sources.base import Snapshot
from pipeline.user import code


def export(name: str, model: Snapshot, saved: Path, settings: ExportSettings, folder: Path) -> ExportResult:
    """Write model.onnx. `saved` is the output of `save`."""
    interface = Interface.load(saved)
    with code.blaming("The export"):
        graph, exporter = model.export(store.load_arrays(saved / store.EXAMPLE), settings)
    lint.refuse_training_mode(graph)
    canonical.conform(graph, interface.inputs, interface.outputs)
    files.save(graph, folder / files.MODEL)
    result = ExportResult(exporter=exporter, opset=graph.opset_imports.get(""), warnings=graph.meta.get("warnings", []))
    for text in result.warnings:
        warn(text)
    say(
        f"{name}: {len(graph.graph)} nodes at opset {result.opset}"
        + ("." if exporter == "none" else f", by {exporter}.")
    )
    return result
