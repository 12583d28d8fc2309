"""Export the saved model to ONNX."""

from pipeline.config.model import ExportSettings
from pipeline.console import say, warn
from pipeline.data import store
from pipeline.data.interface import Interface
from pipeline.files import write_json
from pipeline.graph import canonical, files, lint
from pipeline.stages import command, snapshot
from pipeline.stages.job import Job
from pipeline.user import code


def run(job: Job) -> None:
    saved = job.input("save")
    interface = Interface.load(saved)
    source = snapshot.of(job)
    with code.blaming("The export"):
        model, exporter = source.export(store.load_arrays(saved / store.EXAMPLE), job.settings(ExportSettings))
    lint.refuse_training_mode(model)
    canonical.conform(model, interface.inputs, interface.outputs)
    files.save(model, job.output / files.MODEL)
    warnings = model.meta.get("warnings", [])
    for text in warnings:
        warn(text)
    opset = model.opset_imports.get("")
    write_json(job.output / "export.json", {"exporter": exporter, "opset": opset, "warnings": warnings})
    say(f"{job.name}: {len(model.graph)} nodes at opset {opset}" + ("." if exporter == "none" else f", by {exporter}."))


if __name__ == "__main__":
    command.main("export", __doc__)
