"""Save, restore and run a PyTorch model."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from pipeline.apps.part import Part
from pipeline.config import locations
from pipeline.config.model import ExportSettings, SourceSettings
from pipeline.data.feeds import LABELS, Dataset, Feed
from pipeline.data.interface import Declared, Interface
from pipeline.errors import BadSetting, suggest
from pipeline.files import replace_with_hash
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.sources import base, common
from pipeline.sources.torch import exporting, loading, own_call, weights
from pipeline.sources.torch.calling import Flat, parameters

_WEIGHTS = "weights.pt"
_THREADS = 4  # fixed, so that sums are made in one order on every machine


@contextmanager
def reproducible(own_process: bool) -> Iterator[None]:
    torch.set_num_threads(1)  # weights that the user's function trains depend on the thread count
    yield
    torch.set_num_threads(_THREADS)


def load(settings: SourceSettings) -> TorchSource:
    return TorchSource(loading.load(settings), settings, in_files=_is_in_files(settings))


def adopt(model: object, settings: SourceSettings) -> TorchSource:
    return TorchSource(loading.adopt(model, settings), settings, in_files=False)


def _is_in_files(settings: SourceSettings) -> bool:
    """Whether the weights come from files that the plan hashes, or a pinned hub model, and not from a function."""
    return bool(settings.weights) or not locations.function(settings.source)


class TorchSource:
    mixes_samples = False

    def __init__(self, loaded: loading.LoadedModule, settings: SourceSettings, in_files: bool) -> None:
        """With `in_files`, loading again gives the same weights, so the snapshot holds only their hash."""
        self._loaded, self._settings, self._in_files = loaded, settings, in_files
        self.inputs = loaded.inputs
        dtypes = {tensor.dtype for tensor in loaded.module.parameters() if tensor.is_floating_point()}
        dtype = str(dtypes.pop()).removeprefix("torch.") if len(dtypes) == 1 else None
        self.fallback = Declared(next(iter(parameters(loaded.module)[0]), "input"), dtype)

    def save(self, folder: Path, interface: Interface, example: Arrays) -> list[Tensor]:
        # The state is written first, because running a model can change it.
        with (folder / _WEIGHTS).open("wb") as file:  # given a path, torch would write part of it into the file
            torch.save(dict(self._loaded.module.state_dict()), file)
        if self._in_files:
            replace_with_hash(folder / _WEIGHTS)
        run = TorchSnapshot(self._loaded, self._settings, interface).run
        outputs = run(example)
        weights.refuse_missing(self._loaded.module, outputs)
        own_call.refuse_state(self._loaded.module, run, example, outputs)
        if (original := self._loaded.original) is not None:
            own = TorchSnapshot(replace(self._loaded, module=original), self._settings, interface)
            own_call.refuse_if_different(original, own.run, example, outputs)
        return common.described(outputs)

    def constants(self, feed: Feed) -> tuple[dict[str, Any], list[str]]:
        for name in set(self._settings.constants) - feed.values.keys():
            problem = f"{feed.origin} has no Python value '{name}'. {suggest(name, feed.values)}"
            raise BadSetting(("constants",), problem)
        if self.inputs is not None or not feed.values:
            return {}, []
        given = {name: a for name, a in feed.arrays.items() if name not in feed.values and name != LABELS}
        arrays = {
            name: np.asarray(a, self.fallback.dtype if a.dtype.kind == "f" else None) for name, a in given.items()
        }

        def call(values: Mapping[str, Any]) -> Arrays:
            return Flat(self._loaded, list(arrays), self._settings, values).run(arrays)

        return own_call.constants(call, feed.values, self._settings.constants)

    def recorded(self, data: Dataset) -> Dataset:
        if not isinstance(part := self._loaded.module, Part):
            raise BadSetting(("module",), "this is for an application. Use `pipeline.accelerate`.")
        return part.dataset(data)

    def restore(self, folder: Path, interface: Interface) -> TorchSnapshot:
        if self._in_files:
            return restore(self._settings, folder, interface)
        weights.load_into(self._loaded.module, folder / _WEIGHTS)
        return TorchSnapshot(self._loaded, self._settings, interface)


def restore(settings: SourceSettings, folder: Path, interface: Interface) -> TorchSnapshot:
    """Build the architecture again, and lay the saved weights over it."""
    loaded = loading.load(settings, interface.call)
    if (folder / _WEIGHTS).exists():
        weights.load_into(loaded.module, folder / _WEIGHTS, settings.trust_code)
    return TorchSnapshot(loaded, settings, interface)


def _hashed(tensor: torch.Tensor) -> str:
    torch.save(tensor, content := io.BytesIO())
    return hashlib.sha256(content.getbuffer()).hexdigest()


class TorchSnapshot(base.Snapshot):
    def __init__(self, loaded: loading.LoadedModule, settings: SourceSettings, interface: Interface) -> None:
        self._interface = interface
        self.flat = Flat(loaded, [tensor.name for tensor in interface.inputs], settings, interface.constants)

    def run(self, feed: Arrays) -> Arrays:
        return self.flat.run(feed, self._interface.python_numbers)

    def attributes(self) -> object:
        found = own_call.attributes(self.flat.model)
        return {name: _hashed(item) if torch.is_tensor(item) else repr(item) for name, item in found.items()}

    def weights(self) -> Arrays:
        return {name: t.detach().numpy() for name, t in self.flat.model.state_dict().items() if torch.is_tensor(t)}

    def on_gpu(self, feed: Arrays, half: bool) -> Callable[[], None] | None:
        """Return one eager run on the GPU, from and to GPU memory, where PyTorch has a GPU."""
        if not torch.cuda.is_available():
            return None
        flat = self.flat.cuda().half() if half else self.flat.cuda()
        tensors = [t.cuda().half() if half and t.is_floating_point() else t.cuda() for t in flat.tensors(feed)]

        def run() -> None:
            with torch.no_grad():
                flat.named(*tensors)
            torch.cuda.synchronize()

        return run

    def export(self, example: Arrays, settings: ExportSettings) -> tuple[ir.Model, str]:
        return exporting.export(self.flat, self._interface, example, settings)
