"""Look inside an engine on the GPU: its layers, and its time as a whole and layer by layer."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pipeline.runtime import cuda
from pipeline.runtime.calls import Calls
from pipeline.runtime.program import Program
from pipeline.runtime.slot import Slot


def layers(program: Program) -> list[dict[str, str | None]]:
    inspector = program.engine.create_engine_inspector()
    text = inspector.get_engine_information(program.backend.api.LayerInformationFormat.JSON)
    found = []
    for layer in json.loads(text or "{}").get("Layers", ()):
        details = layer if isinstance(layer, dict) else {"Name": layer}
        output = (details.get("Outputs") or [{}])[0]
        precision = output.get("Datatype") or output.get("Format/Datatype")  # TensorRT 11 split that field
        found.append({"name": details.get("Name"), "type": details.get("LayerType"), "precision": precision})
    return found


def device_time(calls: Calls, feed: Mapping[str, Any], runs: int) -> float:
    slot, stream = calls.start(feed), calls.program.stream.address
    start, end = (cuda.Event(calls.program.device, timed=True) for _ in range(2))
    for _ in range(slot.capture_after):
        slot.run()
    start.record(stream)
    for _ in range(runs):
        slot.run()
    end.record(stream)
    return end.milliseconds_since(start) / runs


def layer_times(calls: Calls, feed: Mapping[str, Any], runs: int) -> dict[str, float]:
    """Use a context of its own, because a profiler cannot be taken off one again."""
    program, served = calls.program, calls.start(feed)
    totals: Counter[str] = Counter()

    class Profiler(program.backend.api.IProfiler):  # type: ignore[misc,name-defined]
        def report_layer_time(self, name: str, milliseconds: Any) -> None:
            totals[name] += milliseconds

    assert served.call
    slot = Slot(program, calls.signature.profile(served.call), capture_after=runs + 2)
    slot.bind(served.call)
    for own, filled in zip(slot.uploads, served.uploads, strict=True):
        cuda.copy(own.address, filled.address, own.size, program.stream.address)
    slot.run()
    program.stream.synchronize()
    slot.context.profiler = Profiler()
    for _ in range(runs):
        slot.run()
        program.stream.synchronize()
    return {name: total / runs for name, total in totals.items()}
