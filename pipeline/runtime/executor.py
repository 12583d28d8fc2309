"""Run one batch through an engine, from host arrays or from arrays that are on the GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.errors import InputError, suggest
from pipeline.runtime import cuda, device_arrays, nvtx
from pipeline.runtime.context_pool import ContextPool
from pipeline.runtime.device_arrays import ArrayLibrary, DeviceArray, View
from pipeline.runtime.execution_context import Binding, ExecutionContext
from pipeline.runtime.loaded_engine import LoadedEngine
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.runtime.pinned import Pool
from pipeline.runtime.signature import Signature, wrong_dtype
from pipeline.runtime.staging import Staging


class Executor:
    """Use it with the engine's device current, from one thread at a time."""

    def __init__(self, loaded: LoadedEngine, max_graphs: int) -> None:
        self.loaded = loaded
        self.signature = Signature(loaded.manifest)
        self.contexts = ContextPool(loaded, self.signature, max_graphs)
        self.pools = {tensor.name: Pool(loaded.device) for tensor in loaded.manifest.outputs}
        self._staging = Staging(loaded.device, self.pools)
        self._libraries: dict[type[ArrayLibrary], ArrayLibrary] = {}

    def prepare(self, feed: Mapping[str, Any]) -> tuple[ExecutionContext, Arrays]:
        arrays = self.signature.host_arrays(feed)
        return self.contexts.context_for(self.signature.call(arrays)), arrays

    def start(self, feed: Mapping[str, Any]) -> ExecutionContext:
        """Queue the upload and the engine."""
        context, arrays = self.prepare(feed)
        stream = self.loaded.begin()
        with nvtx.span("upload"):
            self._upload(context, arrays, stream)
        with nvtx.span("compute"):
            self.contexts.run(context)
        return context

    def on_host(self, feed: Mapping[str, Any]) -> Arrays:
        stream = self.loaded.stream
        try:
            context = self.start(feed)
            with nvtx.span("download"):
                self._staging.download(context.outputs, stream.address)
        finally:
            stream.synchronize()
        return self._staging.results()

    def step(self, inputs: Mapping[str, Any], state: dict[str, Any]) -> Arrays:
        """Run on host arrays and DeviceArrays. Put the state's outputs into `state`, and return the others."""
        loaded, fed_back = self.loaded, self.loaded.manifest.state
        context, stream = self.contexts.context_for(self.signature.call(inputs)), loaded.begin()
        try:
            views = {
                name: self._library(device_arrays.kind_of(array) or ArrayLibrary).view(array, stream)
                for name, array in inputs.items()
                if isinstance(array, DeviceArray)
            }
            self._upload(context, {**inputs, **views}, stream)
            self.contexts.run(context)
            outputs = {binding.name: binding for binding in context.outputs}
            for name, output in fed_back.items():
                if not isinstance(state.get(name), DeviceArray) or state[name].shape != outputs[output].shape:
                    state[name] = DeviceArray(loaded.device, outputs[output].shape, outputs[output].dtype)
                cuda.copy(state[name].memory.address, outputs[output].address, outputs[output].size, stream)
            self._staging.download([b for name, b in outputs.items() if name not in fed_back.values()], stream)
        finally:
            loaded.stream.synchronize()
        for name in fed_back.keys() & set(self.signature.shape_inputs):  # TensorRT reads those on the host
            state[name] = state[name].numpy()
        return self._staging.results()

    def on_device(
        self, feed: Mapping[str, Any], out: Mapping[str, Any], kinds: set[type[ArrayLibrary] | None]
    ) -> dict[str, Any]:
        """Work on the caller's own stream, so that the call is ordered like any other operation of their library."""
        loaded = self.loaded
        plain = device_arrays.Own if kinds == {device_arrays.Own} else ArrayLibrary
        library = self._library(
            next((kind for kind in (device_arrays.TorchArrays, device_arrays.CuPy) if kind in kinds), plain)
        )
        stream = library.stream()
        arrays = {
            tensor.name: self._input(tensor, feed[tensor.name], library, stream) for tensor in loaded.manifest.inputs
        }
        targets = {name: library.view(array, stream, written=True) for name, array in out.items()}
        context = self.contexts.context_for(self.signature.call(arrays))
        # Memory that the library does not order on this stream may be reused as soon as the call returns.
        waits = library.waits or len(kinds) > 1
        with loaded.lent_to(stream), nvtx.span("compute"):
            try:
                self._upload(context, arrays, stream)
                self._run(context, stream)
                results = self._results(context, library, stream, out, targets)
                library.queued((*feed.values(), *results.values()), stream)
                return results
            finally:
                if waits:
                    cuda.synchronize(stream)

    def _upload(self, context: ExecutionContext, arrays: Mapping[str, Any], stream: int) -> None:
        for binding in context.uploads:
            if isinstance(array := arrays[binding.name], View):
                cuda.copy(binding.address, array.address, binding.size, stream)
            elif array.size > 1 and not any(array.strides) and not array.flat[0]:  # as `Tensor.zeros` gives
                cuda.fill_with_zeros(binding.address, binding.size, stream)
            else:
                self._staging.upload(array, binding, stream)

    def _library(self, kind: type[ArrayLibrary]) -> ArrayLibrary:
        if kind not in self._libraries:
            self._libraries[kind] = kind(self.loaded.device, self.loaded.stream.address)
        return self._libraries[kind]

    def _input(self, tensor: Tensor, value: Any, library: ArrayLibrary, stream: int) -> Any:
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
        if view.device not in (None, own := self.loaded.device.index):
            raise InputError(
                f"'{name}' is on GPU {view.device}, and the engine on GPU {own}. Move it, or load the engine there."
            )

    def _run(self, context: ExecutionContext, stream: int) -> None:
        if context.graph:
            context.graph.launch(stream)
            return
        # TensorRT itself is given only our stream: on the default one it would synchronize, and could not be captured.
        own, device = self.loaded.stream.address, self.loaded.device
        cuda.wait_for(own, stream, device)
        self.contexts.run(context)
        cuda.wait_for(stream, own, device)

    def _results(
        self,
        context: ExecutionContext,
        library: ArrayLibrary,
        stream: int,
        out: Mapping[str, Any],
        targets: Mapping[str, View],
    ) -> dict[str, Any]:
        for name in targets.keys() - self.pools.keys():
            raise InputError(f"Unknown output '{name}' in `out`. {suggest(name, self.pools)}")
        results = {}
        for binding in context.outputs:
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
        self.loaded.stream.synchronize()
        self.contexts.close()
        self.loaded.close()
