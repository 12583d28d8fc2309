"""Race a built engine at its first `opt` shape against a hand-captured graph of an engine with that profile alone.

python -m benchmarks.overhead examples/resnet50 resnet50-fp16
"""

import sys
from pathlib import Path

from benchmarks import clock, peers
from benchmarks.raw_graph import RawGraph
from pipeline.building import builder, parser
from pipeline.config.build import Build
from pipeline.data.store import Reference
from pipeline.graph import files
from pipeline.project.layout import Layout
from pipeline.runtime import Engine, trt
from pipeline.speed.benchmark import tuned_batches


def main(project: str, name: str) -> None:
    layout = Layout(Path(project))
    key = layout.recorded("build", name)
    if key is None:
        sys.exit(f"Run `dvc repro` in {project} first.")
    shape, batch = next(iter(tuned_batches(Reference(layout.output("reference", str(key.model)))).items()))
    with Engine.load(layout.output("build", name)) as engine:
        backend, output = trt.load(engine.manifest.backend), engine.manifest.outputs[0].name
        exact = builder.Builder(backend)
        weights = parser.parse(exact, layout.output("precision", name) / files.MODEL)
        serialized = exact.build(Build(), engine.manifest.profiles[:1], "Building the exact engine")
        del weights
        raw, tensors = RawGraph(backend, serialized, 0, batch.inputs, output), peers.on_gpu(batch.inputs)
        clock.checked("the raw graph", raw(), batch.outputs[output])
        clock.checked("the engine", engine(tensors)[output], batch.outputs[output])
        times = clock.race({"engine": clock.repeat(lambda _: engine(tensors)), "raw": clock.repeat(raw)}, calls=200)
    print(
        f"{name}, {shape}: {times['engine']} ms; "
        f"hand-captured {times['raw']} ms; {times['engine'] / times['raw'] - 1:+.1%}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
