"""Run an engine: arrays in and out, by name."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import EngineError
from pipeline.runtime import compatibility, cuda
from pipeline.runtime.manifest import Arrays, Manifest
from pipeline.runtime.program import Program
from pipeline.runtime.signature import Signature
from pipeline.runtime.slot import Slot
from pipeline.runtime.slots import Slots
from pipeline.runtime.staging import Staging


class Engine:
    """An engine on one GPU. Create it with `Engine.load`. Calls from several threads take turns."""

    def __init__(self, program: Program, max_graphs: int) -> None:
        self.manifest = program.manifest
        self._program = program
        self._device = program.device
        self._signature = Signature(program.manifest)
        self._slots = Slots(program, self._signature, max_graphs)
        self._staging = Staging(program.device)
        self._lock = threading.Lock()
        self._closed = False
        self._device.own(self, _release, self._slots, program)

    @classmethod
    def load(cls, path: str | Path, device: int = 0, *, graphs: bool = True, max_graphs: int = 4) -> Engine:
        """Load the engine in a folder, after checking its hash, TensorRT version and GPU against its manifest.

        Every `opt` shape gets a CUDA graph. `max_graphs` bounds how many other shapes keep one.
        """
        folder = Path(path).parent if Path(path).is_file() else Path(path)
        manifest = Manifest.load(folder)
        content = compatibility.read_engine(folder, manifest)
        backend = compatibility.load_backend(manifest)
        try:
            gpu = cuda.describe(device)
        except EngineError as error:
            raise EngineError(f"Engine '{manifest.name}' needs an NVIDIA GPU to run, and {error}.") from None
        compatibility.check_target(manifest, gpu)
        with (context := cuda.Device(device)):
            return cls(Program(manifest, content, backend, context, graphs), max_graphs)

    def __call__(self, feed: Mapping[str, Any]) -> Arrays:
        """Run one batch. The results are the caller's to keep."""
        with self._lock, self._device:
            slot = self._run(feed)
            stream = self._program.stream
            views = {binding.name: self._staging.download(binding, stream) for binding in slot.outputs}
            stream.synchronize()
            return {name: view.copy() for name, view in views.items()}

    def _run(self, feed: Mapping[str, Any]) -> Slot:
        if self._closed:
            raise EngineError(f"Engine '{self.manifest.name}' is closed. Load it again.")
        self._signature.check_names(feed)
        arrays = {tensor.name: self._signature.host_array(tensor, feed[tensor.name]) for tensor in self.manifest.inputs}
        slot = self._slots[self._signature.call(arrays)]
        for binding in slot.uploads:
            self._staging.upload(arrays[binding.name], binding, self._program.stream)
        self._slots.run(slot)
        return slot

    def device_time(self, feed: Mapping[str, Any], runs: int = 100) -> float:
        """Return the milliseconds that the GPU takes for one batch that is already there, as a mean of `runs`."""
        with self._lock, self._device:
            slot = self._run(feed)
            start, end = cuda.Event(self._device, timed=True), cuda.Event(self._device, timed=True)
            for _ in range(slot.capture_after):
                slot.run()
            start.record(self._program.stream.handle)
            for _ in range(runs):
                slot.run()
            end.record(self._program.stream.handle)
            return end.milliseconds_since(start) / runs

    @property
    def graph_count(self) -> int:
        """How many shapes have a CUDA graph now."""
        return self._slots.graph_count()

    def close(self) -> None:
        """Free the engine's memory. Closing twice is harmless."""
        with self._lock, self._device:
            if not self._closed:
                self._closed = True
                _release(self._slots, self._program)
                del self._staging

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _release(slots: Slots, program: Program) -> None:
    if hasattr(program, "engine"):
        program.stream.synchronize()
        slots.close()
        program.close()
