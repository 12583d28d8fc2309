"""Load and run engines. This package needs only NumPy, TensorRT and `cuda-bindings`."""

from pipeline.errors import EngineError, InputError
from pipeline.runtime.buckets import Buckets
from pipeline.runtime.device_arrays import DeviceArray
from pipeline.runtime.engine import Engine
from pipeline.runtime.manifest import Manifest

__all__ = ["Buckets", "DeviceArray", "Engine", "EngineError", "InputError", "Manifest"]
