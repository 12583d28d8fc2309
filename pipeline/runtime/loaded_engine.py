"""An engine on one GPU, with all that its execution contexts share."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import EngineError
from pipeline.runtime import compatibility, cuda, refit
from pipeline.runtime.kernel_cache import KernelCache
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.trt import Backend

_DESERIALIZING = threading.Lock()  # threads share TensorRT's log, and would take each other's errors


class LoadedEngine:
    """Contexts run one after another on one stream, so one scratch buffer serves them all."""

    def __init__(
        self,
        manifest: Manifest,
        content: bytes,
        backend: Backend,
        device: cuda.Device,
        graphs: bool,
        cache: bool,
        weights: Path | None = None,
    ) -> None:
        self.manifest = manifest
        self.backend = backend
        self.device = device
        self.graphs = graphs
        self._gpu = cuda.describe(device.index)
        with _DESERIALIZING:
            backend.take_errors()
            self._runtime = backend.create_runtime(manifest.options)
            self.engine = self._runtime.deserialize_cuda_engine(content)
            if self.engine is None:
                raise compatibility.refusal(backend, manifest, self._gpu)
        if weights:
            refit.apply(backend, self.engine, weights)
        if (streaming := manifest.options.get("weight_streaming")) is not None:
            self._content = content  # TensorRT goes on reading the weights from it
            self.graphs = False
            # TensorRT's own suggestion is cut to 32 bits by its Python bindings.
            backend.stream_weights(self.engine, streaming.get("budget", cuda.free_memory() // 2))
        self._new_context, kernels = backend.context_factory(self.engine)
        self._compiled = kernels  # RTX needs it to outlive every context
        key = [manifest.hashes["engine"], str(self._gpu), str(backend)]
        self._kernels = KernelCache(kernels, key) if cache and kernels is not None else None
        self.has_cached_kernels = bool(self._kernels and self._kernels.saved_size)
        self.stream = cuda.Stream(device)
        self._handover = cuda.Event(device)
        self._last_borrower: int | None = None
        self._scratch = cuda.DeviceMemory(device, backend.scratch_size(self.engine))

    def begin(self) -> int:
        """Return the program's own stream, for work that is about to be queued on it."""
        self._last_borrower = None
        return self.stream.address

    @contextmanager
    def lent_to(self, stream: int) -> Iterator[None]:
        """Let a caller's stream use the engine's memory. Our own stream always ends up behind all such work."""
        if stream != self._last_borrower:
            self._handover.record(self.stream.address)
            self._handover.hold(stream)
        try:
            yield
        finally:
            self._handover.record(stream)
            self._handover.hold(self.stream.address)
            # One handle stands for every thread's own default stream.
            self._last_borrower = None if stream == cuda.PER_THREAD_STREAM else stream

    def create_context(self, profile: int) -> Any:
        context = self._new_context()
        if context is None or not self.backend.select_profile(context, profile, self.begin()):
            raise compatibility.refusal(self.backend, self.manifest, self._gpu)
        self.backend.set_scratch(context, self._scratch.address, self._scratch.size)
        return context

    def on_host(self, name: str) -> bool:
        """Whether TensorRT wants this tensor in host memory, as it does those that set a shape."""
        return bool(self.engine.get_tensor_location(name) == self.backend.api.TensorLocation.HOST)

    def failure(self, what: str) -> EngineError:
        return EngineError(f"Engine '{self.manifest.name}' {what}: {self.backend.take_errors()}")

    def stop_capturing(self, reason: str) -> None:
        self.graphs = False
        warnings.warn(
            f"Engine '{self.manifest.name}' runs without CUDA graphs, so small batches are slower: {reason}",
            stacklevel=2,
        )

    def save_kernels(self) -> None:
        if self._kernels:
            self._kernels.save()

    def close(self) -> None:
        """Let go of TensorRT's objects, each before the one that made it."""
        del self._kernels, self._new_context, self._compiled, self.engine, self._runtime, self._scratch
