"""Build a TensorRT engine and its manifest."""

from pipeline import __version__
from pipeline.config.engine import BuildSettings
from pipeline.console import say
from pipeline.data.interface import Interface
from pipeline.files import hash_file
from pipeline.graph import files
from pipeline.paths import onnx
from pipeline.runtime import trt
from pipeline.runtime.compatibility import this_platform
from pipeline.runtime.manifest import Manifest, Target
from pipeline.stages import command
from pipeline.stages.job import Job


def run(job: Job) -> None:
    settings, interface = job.settings(BuildSettings), Interface.load(job.input("precision"))
    graph, ranges, backend = job.input("precision") / files.MODEL, job.ranges(interface), trt.load(settings.backend)
    built = onnx.build(graph, interface, ranges, backend, settings.build, title=f"Building {job.name}")
    file = job.output / "model.engine"
    file.write_bytes(built.engine)
    gpu = job.key.gpu or {}
    Manifest(
        name=job.name,
        file=file.name,
        precision=job.key.settings["precision"],
        backend=backend.name,
        inputs=built.inputs,
        outputs=built.outputs,
        dims=ranges,
        profiles=built.profiles,
        hashes={"engine": hash_file(file), "onnx": hash_file(graph), "plan": job.key.digest},
        toolchain={trt.MODULES[backend.name]: backend.version, "trt-pipeline": __version__},
        target=Target(this_platform(), gpu.get("name"), gpu.get("compute_capability")),
    ).save(job.output)
    say(f"{job.name}: {file.stat().st_size / 2**20:.2f} MiB with {len(built.profiles)} profiles, by {backend}.")


if __name__ == "__main__":
    command.main("build", __doc__)
