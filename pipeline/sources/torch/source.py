"""Save, restore and run a PyTorch model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from pipeline.config import locations
from pipeline.config.model import ExportSettings, SourceSettings
from pipeline.data.interface import Declared, Interface
from pipeline.files import replace_with_hash
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.sources import base, common
from pipeline.sources.torch import exporting, loading, weights
from pipeline.sources.torch.calling import Flat, inference, parameters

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
    return TorchSource(loading.adopt(model), settings, in_files=False)


def _is_in_files(settings: SourceSettings) -> bool:
    """Whether the weights come from files that the plan hashes, or a pinned hub model, and not from a function."""
    return bool(settings.weights) or not locations.function(settings.source)


class TorchSource:
    mixes_samples = False

    def __init__(self, loaded: loading.LoadedModule, settings: SourceSettings, in_files: bool) -> None:
        """With `in_files`, loading again gives the same weights, so the snapshot holds only their hash."""
        if settings.weights:
            weights.load_into(loaded.module, Path(settings.weights), settings.trust_code)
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
        return common.described(TorchSnapshot(self._loaded, self._settings, interface).run(example))

    def restore(self, folder: Path, interface: Interface) -> TorchSnapshot:
        if self._in_files:
            return restore(self._settings, folder, interface)
        weights.load_into(self._loaded.module, folder / _WEIGHTS)
        return TorchSnapshot(self._loaded, self._settings, interface)


def restore(settings: SourceSettings, folder: Path, interface: Interface) -> TorchSnapshot:
    """Build the architecture again, and lay the saved weights over it."""
    loaded = loading.load(settings)
    if file := folder / _WEIGHTS if (folder / _WEIGHTS).exists() else settings.weights:
        weights.load_into(loaded.module, Path(file), settings.trust_code)
    return TorchSnapshot(loaded, settings, interface)


class TorchSnapshot(base.Snapshot):
    def __init__(self, loaded: loading.LoadedModule, settings: SourceSettings, interface: Interface) -> None:
        self._interface = interface
        self.flat = Flat(loaded, [tensor.name for tensor in interface.inputs], settings)

    def run(self, feed: Arrays) -> Arrays:
        with inference():
            outputs = self.flat.named(*self.flat.tensors(feed))
        return {name: np.array(tensor.detach().numpy()) for name, tensor in outputs.items()}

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
