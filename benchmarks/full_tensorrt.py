"""Full TensorRT's part of `benchmarks.compare`, which runs it in an interpreter that may have no PyTorch.

python -m benchmarks.full_tensorrt          builds the engines, from graphs that are prepared already
python -m benchmarks.full_tensorrt ENGINE   times one, and prints a line of JSON
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from benchmarks import clock, engines
from benchmarks.raw_graph import RawGraph
from pipeline.building import timing_cache
from pipeline.data.store import Reference
from pipeline.graph import edit, files
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.project.layout import Layout
from pipeline.runtime import Engine, trt
from pipeline.runtime.manifest import Arrays
from pipeline.speed.benchmark import tuned_batches

PARAMS = Path(__file__).with_name("tensorrt") / "params.yaml"
LAYOUT = Layout.of(PARAMS)
MODEL, WITH_DEFAULT = "resnet50", "resnet50-fp16-32"


def default_engine(backend: trt.Backend, feed: Arrays) -> Any:
    """Build the plain export with the FP16 flag, as `trtexec --fp16` would, once the parser can read it rightly."""
    edit.infer_types(model := files.load_into_memory(LAYOUT.output("export", MODEL) / files.MODEL))
    for name in backend.spec.parser(backend.version).rewrites:
        rewrite_named(name).apply(model)
    builder = backend.create_builder()
    network, config = backend.create_network(builder, strongly_typed=False), builder.create_builder_config()
    if not (parser := backend.api.OnnxParser(network, backend.logger)).parse(ir.to_proto(model).SerializeToString()):
        raise SystemExit(f"{backend} cannot parse the export: {parser.get_error(0)}")
    config.set_flag(backend.api.BuilderFlag.FP16)
    profile = builder.create_optimization_profile()
    for name, array in feed.items():
        profile.set_shape(name, *[array.shape] * 3)
    config.add_optimization_profile(profile)
    with timing_cache.kept(backend, config):  # so that chance in timing a layer favours neither side
        return builder.build_serialized_network(network, config)


def contest(name: str) -> dict[str, Any]:
    folder, about = engines.validated(PARAMS, name)
    engine = Engine.load(folder)
    manifest, output = engine.manifest, engine.manifest.outputs[0].name
    size, backend = manifest.dims["batch"].max, trt.load(manifest.backend)
    batch = tuned_batches(Reference(LAYOUT.output("reference", MODEL)))[f"batch={size}"]
    feed = engine.to_device(batch.inputs)
    out = engine(feed)
    calls: dict[str, Callable[[int], Any]] = {
        "device": lambda _: engine(feed, out=out)[output],
        "raw-graph": RawGraph(backend, (folder / manifest.file).read_bytes(), 0, batch.inputs, output),
    }
    if name == WITH_DEFAULT:
        calls["tensorrt-default"] = RawGraph(backend, default_engine(backend, batch.inputs), 0, batch.inputs, output)
    errors = {
        who: clock.checked(who, call(0), batch.outputs[output], manifest.precision) for who, call in calls.items()
    }
    times = clock.race({who: clock.repeat(call) for who, call in calls.items()})
    return {"model": MODEL, "batch": size, **about, "ms": times, "errors": errors}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(contest(sys.argv[1])))
    else:
        engines.update(PARAMS, "validate", jobs=1)  # a builder that times its kernels needs the GPU to itself
