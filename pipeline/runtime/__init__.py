"""Load and run engines. This package needs only NumPy, TensorRT and `cuda-bindings`."""

import importlib
from typing import TYPE_CHECKING

from pipeline.errors import EngineError, InputError, QueueFull
from pipeline.runtime.manifest import Manifest

__all__ = ["Batcher", "Buckets", "DeviceArray", "Engine", "EngineError", "InputError", "Manifest", "QueueFull"]
_HOMES = {"Batcher": "batcher", "Buckets": "buckets", "DeviceArray": "device_arrays", "Engine": "engine"}

if TYPE_CHECKING:
    from pipeline.runtime.batcher import Batcher
    from pipeline.runtime.buckets import Buckets
    from pipeline.runtime.device_arrays import DeviceArray
    from pipeline.runtime.engine import Engine
else:

    def __getattr__(name: str) -> object:
        """Import these on first use. `plan` runs every time, and needs neither NumPy nor CUDA's bindings."""
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
