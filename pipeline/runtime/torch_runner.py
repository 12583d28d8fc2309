"""Run a Torch-TensorRT program. PyTorch is imported only when one is loaded."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import EngineError, InputError, require, summary
from pipeline.runtime import compatibility
from pipeline.runtime.manifest import Manifest, Tensor
from pipeline.runtime.signature import wrong_dtype


def library() -> Any:
    """Import either flavour of Torch-TensorRT, without its notices about features that are not used here."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return require("torch_tensorrt", extra="torch-tensorrt-rtx")
    finally:
        logging.disable(before)


def versions() -> dict[str, str]:
    return {"torch_tensorrt": str(library().__version__), "torch": str(require("torch", extra="torch").__version__)}


def narrowed(tensor: Tensor) -> Tensor:
    """TensorRT has no float64."""
    return replace(tensor, dtype="float32", source_dtype="float64") if tensor.dtype == "float64" else tensor


class TorchRunner:
    has_device_time = True

    def __init__(self, folder: Path, content: bytes, manifest: Manifest, device: int) -> None:
        library()  # before TensorRT, whose flavour it chooses
        compatibility.load_backend(manifest)
        for name, version in versions().items():
            if version != manifest.toolchain[name]:
                raise EngineError(
                    f"Engine '{manifest.name}' was compiled with {name} {manifest.toolchain[name]}, and this is "
                    f"{version}. Install that version, or rebuild it here with `dvc repro`."
                )
        self._torch: Any = require("torch", extra="torch")
        self._manifest, self._device = manifest, self._torch.device("cuda", device)
        if device:
            raise EngineError("A Torch-TensorRT engine runs on device 0. Choose the GPU with CUDA_VISIBLE_DEVICES.")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._module = self._torch.export.load(io.BytesIO(content)).module()
        except Exception as error:
            raise EngineError(f"PyTorch cannot load engine '{manifest.name}': {summary(error)}") from error

    def accept(self, name: str, value: Any) -> Any:
        """Return any array on the GPU as a tensor."""
        torch = self._torch
        known = torch.is_tensor(value) or hasattr(value, "__cuda_array_interface__")
        tensor = torch.as_tensor(value, device=self._device) if known else torch.from_dlpack(value)
        for described in self._manifest.inputs:
            if described.name == name and (dtype := str(tensor.dtype).removeprefix("torch.")) != described.dtype:
                raise wrong_dtype(described, dtype)
        return tensor

    def _tensors(self, arrays: Sequence[Any]) -> list[Any]:
        torch = self._torch
        tensors = (
            torch.from_numpy(np.require(a, requirements=["C", "W"])) if isinstance(a, np.ndarray) else a for a in arrays
        )
        return [tensor.to(self._device).contiguous() for tensor in tensors]

    def run(self, arrays: Sequence[Any], out: Mapping[str, Any]) -> list[Any]:
        try:
            with self._torch.no_grad():
                results = list(self._module(*self._tensors(arrays)))
        except Exception as error:
            raise EngineError(f"Engine '{self._manifest.name}' failed to run: {summary(error, 2)}") from error
        if not out and all(isinstance(array, np.ndarray) for array in arrays):
            return [result.cpu().numpy() for result in results]
        for number, (name, result) in enumerate(zip((t.name for t in self._manifest.outputs), results, strict=True)):
            if name in out:
                target = self.accept(name, out[name])
                if (target.shape, target.dtype) != (result.shape, result.dtype):
                    raise InputError(f"'{name}' in `out` must be {result.dtype}{list(result.shape)} for this call.")
                target.copy_(result)
                results[number] = out[name]
        return results

    def device_time(self, arrays: Sequence[Any], runs: int) -> float:
        tensors = self._tensors(arrays)
        start, end = (self._torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.run(tensors, {})
        start.record()
        for _ in range(runs):
            self.run(tensors, {})
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) / runs)

    def close(self) -> None:
        del self._module


RUNNER = TorchRunner
