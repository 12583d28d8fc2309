"""Read and write DLPack capsules, for GPU arrays that have no `__cuda_array_interface__`."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

CUDA = 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_BOOL = 6


class _Tensor(ctypes.Structure):
    """DLTensor, which is the first member of the struct in a `dltensor` capsule."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule: object) -> _Tensor:
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return _Tensor.from_address(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


def interface(capsule: object) -> dict[str, Any]:
    """Describe a capsule's array as `__cuda_array_interface__` would. It is valid while the capsule lives."""
    tensor = _tensor_in(capsule)
    dtype = "bool" if tensor.code == _BOOL else f"{_KINDS.get(tensor.code, 'unknown')}{tensor.bits}"
    strides = tuple(step * tensor.bits // 8 for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return {"shape": tuple(tensor.shape[: tensor.ndim]), "typestr": dtype, "data": (address, False), "strides": strides}


class _Disguise:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.__array_interface__ = {
            key: owner.__cuda_array_interface__[key] for key in ("version", "shape", "typestr", "data")
        }


def capsule_of(owner: Any, device: int) -> object:
    """Export a GPU array. NumPy, which never reads the memory, writes the capsule and keeps the owner alive."""
    capsule = np.asarray(_Disguise(owner)).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = CUDA, device
    return capsule
