"""Write the graph that TensorRT is given, in the engine's precision."""

from pipeline.config.engine import PrecisionSettings
from pipeline.console import say
from pipeline.files import write_json
from pipeline.graph import files
from pipeline.precision import autocast, folding
from pipeline.stages import command
from pipeline.stages.job import Job


def run(job: Job) -> None:
    settings, reference = job.settings(PrecisionSettings), job.engine_reference()
    interface = reference.with_output_axes()
    interface.save(job.output)
    model = files.load(job.input("simplify") / files.MODEL)
    folding.fold_pixels(model, interface)
    if settings.precision == "fp32":
        files.save(model, job.output / files.MODEL)
        return
    feeds = (batch.inputs for batch in reference.batches())
    converted = autocast.to_fp16(model, feeds, protect=bool(settings.repair), keep_io=settings.io == "fp32")
    files.save(converted.model, job.output / files.MODEL)
    kept = [{"name": name, "reason": reason} for name, reason in converted.kept.items()]
    write_json(job.output / "precision.json", {"low_precision_nodes": converted.low_nodes, "fp32_nodes": kept})
    say(f"{job.name}: {converted.low_nodes} nodes in fp16, {len(kept)} kept in fp32.")


if __name__ == "__main__":
    command.main("precision", __doc__)
