"""The two ways through an engine for one batch: from host arrays, and from arrays on the GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.errors import InputError, suggest
from pipeline.runtime import cuda, device_arrays, nvtx
from pipeline.runtime.device_arrays import Library, View
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.runtime.pinned import Pool
from pipeline.runtime.program import Program
from pipeline.runtime.signature import Signature, wrong_dtype
from pipeline.runtime.slot import Binding, Slot
from pipeline.runtime.slots import Slots
from pipeline.runtime.staging import Staging


class Calls:
    """Use it with the program's device current, from one thread at a time."""

    def __init__(self, program: Program, max_graphs: int) -> None:
        self.program = program
        self.signature = Signature(program.manifest)
        self.slots = Slots(program, self.signature, max_graphs)
        self.pools = {tensor.name: Pool(program.device) for tensor in program.manifest.outputs}
        self._staging = Staging(program.device, self.pools)
        self._libraries: dict[type[Library], Library] = {}

    def prepare(self, feed: Mapping[str, Any]) -> tuple[Slot, Arrays]:
        arrays = {t.name: self.signature.host_array(t, feed[t.name]) for t in self.program.manifest.inputs}
        return self.slots[self.signature.call(arrays)], arrays

    def start(self, feed: Mapping[str, Any]) -> Slot:
        """Queue the upload and the engine."""
        slot, arrays = self.prepare(feed)
        stream = self.program.begin()
        with nvtx.span("upload"):
            for binding in slot.uploads:
                self._staging.upload(arrays[binding.name], binding, stream)
        with nvtx.span("compute"):
            self.slots.run(slot)
        return slot

    def on_host(self, feed: Mapping[str, Any]) -> Arrays:
        stream = self.program.stream
        try:
            slot = self.start(feed)
            with nvtx.span("download"):
                self._staging.download(slot.outputs, stream.address)
        finally:
            stream.synchronize()
        return self._staging.results()

    def on_device(
        self, feed: Mapping[str, Any], out: Mapping[str, Any], kinds: set[type[Library] | None]
    ) -> dict[str, Any]:
        """Work on the caller's own stream, so that the call is ordered like any other operation of their library."""
        program = self.program
        library = self._library(
            next((kind for kind in (device_arrays.Torch, device_arrays.CuPy) if kind in kinds), Library)
        )
        stream = library.stream()
        arrays = {
            tensor.name: self._input(tensor, feed[tensor.name], library, stream) for tensor in program.manifest.inputs
        }
        targets = {name: library.view(array, stream, written=True) for name, array in out.items()}
        slot = self.slots[self.signature.call(arrays)]
        # Memory that the library does not order on this stream may be reused as soon as the call returns.
        waits = library.waits or len(kinds) > 1
        with program.lent_to(stream), nvtx.span("compute"):
            try:
                for binding in slot.uploads:
                    array = arrays[binding.name]
                    if isinstance(array, View):
                        cuda.copy(binding.address, array.address, binding.size, stream)
                    else:
                        self._staging.upload(array, binding, stream)
                self._run(slot, stream)
                return self._results(slot, library, stream, out, targets)
            finally:
                if waits:
                    cuda.synchronize(stream)

    def _library(self, kind: type[Library]) -> Library:
        if kind not in self._libraries:
            self._libraries[kind] = kind(self.program.device, self.program.stream.address)
        return self._libraries[kind]

    def _input(self, tensor: Tensor, value: Any, library: Library, stream: int) -> Any:
        if device_arrays.kind_of(value) is None:
            return self.signature.host_array(tensor, value)
        if tensor.name in self.signature.shape_inputs:
            raise InputError(f"Input '{tensor.name}' sets a shape, so it is read on the host. Pass a NumPy array.")
        view = library.view(value, stream)
        if view.dtype != tensor.dtype:
            raise wrong_dtype(tensor, view.dtype)
        self._check_device(tensor.name, view)
        return view

    def _check_device(self, name: str, view: View) -> None:
        if view.device not in (None, own := self.program.device.index):
            raise InputError(
                f"'{name}' is on GPU {view.device}, and the engine on GPU {own}. Move it, or load the engine there."
            )

    def _run(self, slot: Slot, stream: int) -> None:
        if slot.graph:
            slot.graph.launch(stream)
            return
        # TensorRT itself is given only our stream: on the default one it would synchronize, and could not be captured.
        own, device = self.program.stream.address, self.program.device
        cuda.wait_for(own, stream, device)
        self.slots.run(slot)
        cuda.wait_for(stream, own, device)

    def _results(
        self, slot: Slot, library: Library, stream: int, out: Mapping[str, Any], targets: Mapping[str, View]
    ) -> dict[str, Any]:
        for name in targets.keys() - self.pools.keys():
            raise InputError(f"Unknown output '{name}' in `out`. {suggest(name, self.pools)}")
        results = {}
        for binding in slot.outputs:
            if binding.name in targets:
                results[binding.name], address = out[binding.name], self._checked(targets[binding.name], binding)
            else:
                results[binding.name], address = library.empty(binding.shape, binding.dtype)
            cuda.copy(address, binding.address, binding.size, stream)
        return results

    def _checked(self, view: View, binding: Binding) -> int:
        if (view.shape, view.dtype) != (binding.shape, binding.dtype.name):
            raise InputError(
                f"'{binding.name}' in `out` is {view.dtype}{list(view.shape)}; "
                f"this call gives {binding.dtype}{list(binding.shape)}."
            )
        self._check_device(binding.name, view)
        return view.address

    def close(self) -> None:
        self.program.stream.synchronize()
        self.slots.close()
        self.program.close()
