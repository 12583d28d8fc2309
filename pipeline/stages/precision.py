"""Write the graph that TensorRT is given, in the engine's precision."""

import shutil

from pipeline.config.engine import PrecisionSettings
from pipeline.console import say
from pipeline.data.store import Reference
from pipeline.files import write_json
from pipeline.graph import files
from pipeline.precision import autocast
from pipeline.stages import command
from pipeline.stages.job import Job


def run(job: Job) -> None:
    settings, reference = job.settings(PrecisionSettings), Reference(job.input("reference"))
    reference.interface.save(job.output)
    if settings.precision == "fp32":
        for file in job.input("simplify").glob(f"{files.MODEL}*"):
            shutil.copyfile(file, job.output / file.name)
        return
    feeds = (batch.inputs for batch in reference.batches())
    converted = autocast.to_fp16(job.input("simplify") / files.MODEL, feeds, protect=bool(settings.repair))
    files.save(converted.model, job.output / files.MODEL)
    kept = [{"name": name, "reason": reason} for name, reason in converted.kept.items()]
    write_json(job.output / "precision.json", {"low_precision_nodes": converted.low_nodes, "fp32_nodes": kept})
    say(f"{job.name}: {converted.low_nodes} nodes in fp16, {len(kept)} kept in fp32.")


if __name__ == "__main__":
    command.main("precision", __doc__)
