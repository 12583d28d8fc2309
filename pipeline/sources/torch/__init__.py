"""PyTorch models: a function, a TorchScript file, a .pt2 export, or a Hugging Face model."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from pipeline.config.model import ExportSettings, SourceSettings
from pipeline.data.interface import Declared, Interface
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.sources import base
from pipeline.sources.torch import exporting, loading, weights
from pipeline.sources.torch.calling import Flat, parameters

_WEIGHTS = "weights.pt"


def load(settings: SourceSettings) -> Source:
    loaded = loading.load(settings)
    if settings.weights:
        weights.load_into(loaded.module, Path(settings.weights))
    return Source(loaded, settings)


class Source:
    def __init__(self, loaded: loading.Loaded, settings: SourceSettings) -> None:
        self._loaded, self._settings = loaded, settings
        self.inputs = loaded.inputs
        dtypes = {tensor.dtype for tensor in loaded.module.parameters() if tensor.is_floating_point()}
        dtype = str(dtypes.pop()).removeprefix("torch.") if len(dtypes) == 1 else None
        self.fallback = Declared(next(iter(parameters(loaded.module)[0]), "input"), dtype)

    def save(self, folder: Path, interface: Interface, example: Arrays) -> list[Tensor]:
        # The state is written first, because running a model can change it.
        with (folder / _WEIGHTS).open("wb") as file:  # given a path, torch would write part of it into the file
            torch.save(dict(self._loaded.module.state_dict()), file)
        return base.described(Snapshot(self._loaded, self._settings, interface).run(example))


def restore(settings: SourceSettings, folder: Path, interface: Interface) -> Snapshot:
    """Build the architecture again, and lay the saved weights over it."""
    loaded = loading.load(settings)
    weights.load_into(loaded.module, folder / _WEIGHTS)
    return Snapshot(loaded, settings, interface)


class Snapshot:
    def __init__(self, loaded: loading.Loaded, settings: SourceSettings, interface: Interface) -> None:
        self._interface = interface
        self._flat = Flat(loaded, [tensor.name for tensor in interface.inputs], settings)

    def run(self, feed: Arrays) -> Arrays:
        with torch.no_grad():
            outputs = self._flat.named(*self._flat.tensors(feed))
        return {name: np.array(tensor.detach().numpy()) for name, tensor in outputs.items()}

    def export(self, example: Arrays, settings: ExportSettings) -> tuple[ir.Model, str]:
        return exporting.export(self._flat, self._interface, example, settings)
