"""Build a TensorRT engine and its manifest."""

import functools
from pathlib import Path

from pipeline import __version__
from pipeline.checks.judge import Judge
from pipeline.config.engine import Build, BuildSettings, Tolerances
from pipeline.console import say
from pipeline.data.interface import Interface
from pipeline.files import hash_file, write_json
from pipeline.graph import files
from pipeline.paths import onnx, tuning
from pipeline.runtime import trt
from pipeline.runtime.compatibility import this_platform
from pipeline.runtime.manifest import Manifest, Target
from pipeline.stages import command
from pipeline.stages.job import Job

_FILE = "model.engine"


def run(job: Job) -> None:
    settings, graph = job.settings(BuildSettings), job.input("precision") / files.MODEL
    backend = trt.load(settings.backend)
    make = functools.partial(_make, job, backend, hash_file(graph))
    if settings.build.tune:
        judge = Judge(job.engine_reference(), job.settings(Tolerances))
        write_json(job.output / "tuning.json", {"tuning": tuning.tune(make, graph, settings.build, judge, job.output)})
    else:
        make(graph, settings.build, job.output)
    say(f"{job.name}: {(job.output / _FILE).stat().st_size / 2**20:.2f} MiB, by {backend}.")


def _make(job: Job, backend: trt.Backend, graph_hash: str, graph: Path, options: Build, folder: Path) -> None:
    interface = Interface.load(job.input("precision"))
    ranges = job.ranges(interface)
    built = onnx.build(graph, interface, ranges, backend, options, title=f"Building {job.name}")
    (folder / _FILE).write_bytes(built.engine)
    gpu = (job.key.gpu if backend.name == "tensorrt" else None) or {}  # a tuned RTX engine is still portable
    Manifest(
        name=job.name,
        file=_FILE,
        precision=job.key.settings["precision"],
        backend=backend.name,
        inputs=built.inputs,
        outputs=built.outputs,
        dims=ranges,
        profiles=built.profiles,
        hashes={"engine": hash_file(folder / _FILE), "onnx": graph_hash, "plan": job.key.digest},
        toolchain={trt.MODULES[backend.name]: backend.version, "trt-pipeline": __version__},
        target=Target(this_platform(), gpu.get("name"), gpu.get("compute_capability")),
    ).save(folder)


if __name__ == "__main__":
    command.main("build", __doc__)
