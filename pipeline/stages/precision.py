"""Write the graph that TensorRT is given, in the engine's precision."""

import functools

import onnx_ir as ir

from pipeline.checks.judge import Judge
from pipeline.config.engine import PrecisionSettings, Tolerances
from pipeline.console import say, warn
from pipeline.files import write_json
from pipeline.graph import files
from pipeline.paths import trial
from pipeline.precision import folding, lowering, quantize, repair
from pipeline.runtime import trt
from pipeline.stages import command, recipes
from pipeline.stages.job import SEEN, Job


def run(job: Job) -> None:
    reference = job.engine_reference()
    interface = reference.with_output_axes()
    interface.save(job.output)
    model = files.load(job.input("simplify") / files.MODEL)
    folding.fold_pixels(model, interface)
    files.save(model if job.key.settings["precision"] == "fp32" else _lowered(job, model), job.output / files.MODEL)


def _lowered(job: Job, model: ir.Model) -> ir.Model:
    settings, reference = job.settings(PrecisionSettings), job.engine_reference()
    if settings.precision == "int8" and (version := job.key.libraries.get(trt.MODULES["rtx"])):
        quantize.check_int8_on_rtx(model, settings.keep_fp32, version)
    judge = Judge(reference, job.settings(Tolerances)) if settings.repair else None
    opener: repair.Opener = repair.on_cpu
    if settings.repair == "engine":
        opener = functools.partial(trial.engine_of, recipes.of(job.key, reference))
    lowered = lowering.lower(model, settings, reference, judge, opener)
    record = lowered.record()
    write_json(job.output / "precision.json", record)
    write_json(job.output / SEEN, {"samples": sorted(lowered.seen)})
    for text in record["warnings"]:
        warn(text)
    share = "" if lowered.share is None else f" ({lowered.share:.1%} of the arithmetic)"
    say(
        f"{job.name}: {record['low_precision_nodes']} nodes in {settings.precision}{share}, "
        f"{len(record['fp32_nodes'])} kept in fp32."
    )
    return lowered.model


if __name__ == "__main__":
    command.main("precision", __doc__)
