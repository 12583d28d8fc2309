"""Look inside an engine on the GPU: its layers, and its time as a whole and layer by layer."""

import json
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pipeline.runtime import cuda
from pipeline.runtime.executor import Executor
from pipeline.runtime.loaded_engine import LoadedEngine


def layers(loaded: LoadedEngine) -> list[dict[str, str | None]]:
    inspector = loaded.engine.create_engine_inspector()
    text = inspector.get_engine_information(loaded.backend.api.LayerInformationFormat.JSON)
    found = []
    for layer in json.loads(text or "{}").get("Layers", ()):
        details = layer if isinstance(layer, dict) else {"Name": layer}
        output = (details.get("Outputs") or [{}])[0]
        precision = output.get("Datatype") or output.get("Format/Datatype")  # TensorRT 11 split that field
        found.append({"name": details.get("Name"), "type": details.get("LayerType"), "precision": precision})
    return found


def device_time(executor: Executor, feed: Mapping[str, Any], runs: int) -> float:
    context, stream = executor.start(feed), executor.loaded.stream.address
    start, end = (cuda.Event(executor.loaded.device, timed=True) for _ in range(2))
    for _ in range(context.capture_after):
        context.run()
    start.record(stream)
    for _ in range(runs):
        context.run()
    end.record(stream)
    return end.milliseconds_since(start) / runs


def layer_times(executor: Executor, feed: Mapping[str, Any], runs: int) -> dict[str, float]:
    """The context is not used again, because a profiler cannot be taken off it. Layers that never ran are left out."""
    loaded, context = executor.loaded, executor.start(feed)
    totals: Counter[str] = Counter()

    class Profiler(loaded.backend.api.IProfiler):  # type: ignore[misc,name-defined]
        def report_layer_time(self, name: str, milliseconds: Any) -> None:
            totals[name] += milliseconds

    loaded.stream.synchronize()
    executor.contexts.discard(context)
    context.graph, context.capture_after = None, sys.maxsize
    context.trt_context.profiler = Profiler()
    for _ in range(runs):
        context.run()
        loaded.stream.synchronize()
    return {name: total / runs for name, total in totals.items() if total}
