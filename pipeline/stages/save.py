"""Load a model, learn its inputs and outputs, and save a snapshot that all later stages start from."""

from dataclasses import replace

from pipeline import sources
from pipeline.config.model import DataSettings, SourceSettings
from pipeline.console import say
from pipeline.data import batches, store, survey
from pipeline.data.interface import Interface
from pipeline.runtime.manifest import Arrays
from pipeline.stages import command
from pipeline.stages.job import Job
from pipeline.user import code

_ADVICE = "Check the data against what the model takes. If axis 0 is not a batch, give the shapes under `inputs`."


def _example(data: DataSettings, interface: Interface, rows: int) -> Arrays:
    return next(batches.samples(data.model_copy(update={"max_samples": rows}), interface, interface.ranges)).inputs


def run(job: Job) -> None:
    settings, data = job.settings(SourceSettings), job.settings(DataSettings)
    source = sources.named(settings.framework).load(settings)
    interface = survey.survey(source.inputs, source.fallback, settings, data)
    takes = "; ".join(map(str, interface.inputs))
    with code.blaming(f"Running the model on {takes}", _ADVICE):
        try:  # two samples, since a squeeze() in the model drops the batch axis of one
            example = _example(data, interface, rows=2)
            outputs = tuple(source.save(job.output, interface, example))
        except Exception:
            example = _example(data, interface, rows=1)
            outputs = tuple(source.save(job.output, interface, example))
    replace(interface, outputs=outputs).save(job.output)
    store.save_arrays(job.output / store.EXAMPLE, example)
    say(f"{job.name} takes {takes}, and gives {', '.join(tensor.name for tensor in outputs)}.")


if __name__ == "__main__":
    command.main("save", __doc__)
