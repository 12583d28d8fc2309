"""PyTorch models: a module, a TorchScript file, a .pt2 export, or a Hugging Face model."""

from __future__ import annotations

import sys
import zipfile
from pathlib import Path

from pipeline.config import locations
from pipeline.sources.base import SourceSpec


def is_torchscript(path: Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


class Torch(SourceSpec):
    name = "torch"
    module = "torch"
    suffixes = (".pt", ".pth", ".pt2", ".ts", ".torchscript", ".jit", ".ckpt", ".bin", ".safetensors")
    own_settings = ("weights", "exporter", "opset", "constants", "run", "module")
    run_libraries = ("torch",)
    export_libraries = ("onnxscript",)
    hub_library = "transformers"
    snapshot_needs_code = True
    timed_on_gpu = True

    def owns_object(self, model: object) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)

    def owns_file(self, path: Path) -> bool:
        return super().owns_file(path) or is_torchscript(path) or locations.is_pretrained(str(path))

    def check_weights(self, path: Path) -> None:
        self.framework()
        from pipeline.sources.torch import weights

        weights.read(path)

    def holds_only_weights(self, path: Path) -> bool:
        return path.is_file() and path.suffix != ".pt2" and not is_torchscript(path)


SPEC = Torch()
