"""Run an engine: arrays in and out, by name."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pipeline.errors import EngineError, InputError, suggest
from pipeline.files import read_json_object
from pipeline.runtime import compatibility, cuda, introspect, native_engine
from pipeline.runtime.device_arrays import from_host
from pipeline.runtime.framework_engine import FrameworkEngine
from pipeline.runtime.host_engine import HostEngine
from pipeline.runtime.manifest import FILE_NAME, Array, Arrays, Manifest, related, sidecar
from pipeline.runtime.native_engine import NativeEngine
from pipeline.runtime.session import Session
from pipeline.runtime.signature import Signature

CPU = "cpu"
Where = int | Literal["cpu"]


def pinned_zeros(device: cuda.Device | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if device is None:
        return np.zeros(shape, dtype)
    with device:
        return cuda.pinned_zeros(device, shape, dtype)


def locate(path: str | Path, device: Where = 0, allow_host_code: bool = False) -> tuple[Path, Manifest]:
    """Return the folder and the manifest of an engine. TensorRT describes a file that has none, on the GPU."""
    path = Path(path)
    if not path.is_file():
        if not path.exists() and path.suffix in (".trt", ".engine", ".plan"):
            raise EngineError(f"{path} does not exist. `trt-pipeline convert` or `dvc repro` builds an engine.")
        parts = sorted(file.parent.name for file in path.glob(f"*/{FILE_NAME}"))
        if parts and not (path / FILE_NAME).exists():
            raise EngineError(f"{path} holds several engines: {', '.join(parts)}. Load one of these folders.")
        return path, Manifest.load(path)
    if sidecar(path).is_file():
        return path.parent, replace(Manifest.read(sidecar(path)), file=path.name)
    beside = path.with_name(FILE_NAME)  # which may be another program's
    if "format_version" in read_json_object(beside) or (beside.exists() and path.name in ("model.engine", FILE_NAME)):
        manifest = Manifest.load(path.parent)
        if path.name in (manifest.file, *manifest.files) or path.suffix == ".json":
            return path.parent, manifest
    return path.parent, introspect.describe(path, 0 if isinstance(device, str) else device, allow_host_code)


def _verdict_of(folder: Path, manifest: Manifest) -> dict[str, str]:
    """A project's artifacts/engines is written before validation, so only artifacts/validate says if it has failed."""
    folder = folder.absolute()
    for built in (parent for parent in folder.parents[:2] if parent.name == "engines" and not manifest.verdict):
        found = read_json_object(built.with_name("validate") / folder.relative_to(built) / FILE_NAME)
        verdict = dict((provenance := found.get("provenance", {})).get("verdict", {}))
        if provenance.get("repaired_from", "") == manifest.hashes.get("engine"):
            return {"status": "failed", "reason": "The repaired engine is in artifacts/validate."}
        if found.get("hashes") == manifest.hashes and verdict.get("status") == "failed":
            return verdict
    return manifest.verdict


def _check_verdict(folder: Path, manifest: Manifest, require_passed: bool, allow_failed: bool) -> None:
    verdict = _verdict_of(folder, manifest)
    status, reason = verdict.get("status"), verdict.get("reason")
    if require_passed and not status:
        raise EngineError(
            f"Engine '{manifest.name}' carries no verdict, and `require_passed` is set. Load a folder that validation "
            "wrote, such as artifacts/validate/<name>."
        )
    if require_passed and status != "passed":
        raise EngineError(f"Engine '{manifest.name}' is {status}, and `require_passed` is set. {reason}")
    if status == "failed" and not allow_failed:
        raise EngineError(
            f"Engine '{manifest.name}' has failed validation: {reason}\nTo run it all the same, pass "
            "`allow_failed=True`, or --allowFailed on the command line."
        )


class Engine:
    """An engine on one GPU. Create it with `Engine.load`. Calls from several threads take turns."""

    def __init__(self, implementation: NativeEngine | FrameworkEngine | HostEngine) -> None:
        self.manifest = implementation.manifest
        self.padding, self.device = implementation.padding, implementation.device
        self._implementation = implementation

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: Where = 0,
        *,
        graphs: bool = True,
        max_graphs: int = 4,
        cache: bool = True,
        weights: str | Path | None = None,
        allow_host_code: bool = False,
        require_passed: bool = False,
        pad: bool = True,
        allow_failed: bool = False,
    ) -> Engine:
        """Load an engine's folder or file, after checking its hash, TensorRT version and GPU against its manifest.

        A file with no manifest is loaded unchecked. If it is version-compatible, it holds code for the host, and
        loads only with `allow_host_code`. An engine that has failed validation loads only with `allow_failed`;
        `require_passed` refuses every one that has not passed.

        Every `opt` shape gets a CUDA graph. `max_graphs` bounds how many other shapes keep one. `cache` keeps the
        kernels that RTX compiles on disk. `weights` is an ONNX file to refit an engine built with `refit` from.

        Where validation has found it harmless and faster, host arrays are padded to the next `opt` size, and the
        results cut back. `pad=False` turns that off.

        `device="cpu"` runs the graph that the engine was built from in its place, for tests with no GPU.
        """
        if isinstance(device, str) and device != CPU:
            raise EngineError(f'`device` is a GPU\'s number or "cpu", and not {device!r}.')
        folder, manifest = locate(path, device, allow_host_code)
        _check_verdict(folder, manifest, require_passed, allow_failed)
        if weights and not manifest.options.get("refit"):
            raise EngineError(
                f"Engine '{manifest.name}' takes no other weights. Build it with `build: {{refit: true}}`."
            )
        if isinstance(device, str):
            if weights:
                raise EngineError('With device="cpu" the graph runs with its own weights. Remove `weights`.')
            try:
                stand_in = importlib.import_module("pipeline.graph.stand_in")
            except ImportError as error:  # a server's install has only the runtime
                raise EngineError(f'device="cpu" needs the full install ({error}). Run `pip install .`.') from None
            compatibility.check_files(folder, manifest)
            return cls(HostEngine(manifest, stand_in.runner(folder, manifest)))
        if manifest.hosted:
            return cls(FrameworkEngine(folder, manifest, device))
        loaded = native_engine.deserialize(folder, manifest, device, graphs, cache, Path(weights) if weights else None)
        with loaded.device:
            return cls(NativeEngine(loaded, max_graphs, pad))

    def __call__(self, feed: Mapping[str, Any], *, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run one batch. The results are the caller's to keep, and are on the GPU if an input is.

        `out` names arrays on the GPU to write results into.
        """
        return self._implementation.run(feed, out)

    def run_all(self, feeds: Sequence[Mapping[str, Any]]) -> list[Arrays]:
        """Run some small batches back to back, and return NumPy arrays. An input may be one of our `DeviceArray`s.

        All are queued before any is waited for, so other threads have Python to themselves meanwhile.
        """
        if isinstance(self._implementation, NativeEngine):
            return self._implementation.run_all(feeds)
        return [self(feed) for feed in feeds]

    def map(self, feeds: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """Yield the results of many batches in order, with their uploads, computing and downloads overlapped.

        It reads up to three batches ahead. A batch's arrays may be filled again once the next is asked for.
        """
        return self._implementation.map(feeds)

    def session(self) -> Session:
        """Return a fresh state for one caller of an engine that has `state`. Call that in the engine's place."""
        if not (self.manifest.state and isinstance(self._implementation, NativeEngine | HostEngine)):
            raise EngineError(f"Engine '{self.manifest.name}' has no state. Add `state` to its model, on `path: onnx`.")
        return Session(self.manifest, self._implementation.step)

    def pinned_inputs(self, **sizes: int) -> Arrays:
        """Return zeroed input arrays in pinned memory, to fill in place. The GPU reads them with no copy on the host.

        Each dynamic axis has the size given, or else its first `opt` size.
        """
        dims = self.manifest.dims
        for axis, size in sizes.items():
            if axis not in dims:
                raise InputError(f"Engine '{self.manifest.name}' has no dynamic axis '{axis}'. {suggest(axis, dims)}")
            if size not in dims[axis]:
                raise InputError(f"Axis '{axis}' is {size}; the engine takes {dims[axis]}.")
        point = related(dims, {axis: sizes.get(axis, allowed.opt[0]) for axis, allowed in dims.items()})
        return {t.name: pinned_zeros(self.device, t.at(point), np.dtype(t.dtype)) for t in self.manifest.inputs}

    def to_device(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Copy inputs to the GPU, for a program that has no array library there."""
        feed = (signature := Signature(self.manifest)).inputs(feed)
        arrays = {tensor.name: signature.host_array(tensor, feed[tensor.name]) for tensor in self.manifest.inputs}
        return {name: from_host(array, self.device) if self.device else array for name, array in arrays.items()}

    def warm_up(self) -> None:
        """Compile and capture every `opt` shape now, and not on its first call."""
        for profile in self.manifest.profiles:
            if profile.exact:
                feed = {t.name: t.zeros(profile.shapes[t.name].opt) for t in self.manifest.inputs}
                for name, values in profile.values.items():
                    feed[name] = np.array(values.opt, feed[name].dtype).reshape(feed[name].shape)
                if isinstance(self._implementation, NativeEngine):
                    self._implementation.warm_up(feed)
                else:
                    self({name: array.copy() for name, array in feed.items()})

    @property
    def has_cached_kernels(self) -> bool:
        """Whether RTX has found its kernels in the cache, and so has none to compile for the `opt` shapes."""
        own = self._implementation
        return isinstance(own, NativeEngine) and own.executor.loaded.has_cached_kernels

    def device_time(self, feed: Mapping[str, Any], runs: int = 100) -> float:
        """Return the milliseconds that the GPU takes for one batch that is already there, as a mean of `runs`."""
        return self._implementation.device_time(feed, runs)

    @property
    def has_device_time(self) -> bool:
        """Whether `device_time` works. TensorFlow does not report it for a TF-TRT engine."""
        return self._implementation.has_device_time

    def layer_times(self, feed: Mapping[str, Any], runs: int = 10) -> dict[str, float]:
        """Return each layer's milliseconds, in running order. Timing them one by one adds to their sum."""
        return self._implementation.layer_times(feed, runs)

    def layers(self) -> list[dict[str, str | None]]:
        """Return each fused layer's `name`, and its `type` and `precision` where the engine was built with details."""
        return self._implementation.layers()

    @property
    def graph_count(self) -> int:
        """How many shapes have a CUDA graph now."""
        return self._implementation.graph_count

    def close(self) -> None:
        """Free the engine's memory. Results stay valid, and closing twice is harmless."""
        self._implementation.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
