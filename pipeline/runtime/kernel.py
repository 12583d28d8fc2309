"""Compile a CUDA kernel with NVRTC, and launch it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from cuda.bindings import driver, nvrtc

from pipeline.errors import EngineError
from pipeline.runtime import cuda


def compiled(source: str, compute_capability: str) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{compute_capability.replace('.', '')}".encode()])[0]:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise EngineError(f"NVRTC cannot compile for this GPU ({log.decode().strip(chr(0))}). Upgrade it.")
        nvrtc.nvrtcGetCUBIN(program, binary := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    def __init__(self, device: cuda.Device, source: str, name: str) -> None:
        binary = compiled(source, cuda.describe(device.index).compute_capability)
        with device:
            module = cuda.check(driver.cuModuleLoadData(binary))
            device.own(self, driver.cuModuleUnload, module)
            self._function = cuda.check(driver.cuModuleGetFunction(module, name.encode()))

    def launch(
        self, grid: tuple[int, int], threads: int, stream: int, addresses: Sequence[int], numbers: Sequence[int]
    ) -> None:
        """The kernel takes pointers, and then ints."""
        arguments = (*addresses, *numbers), (*[ctypes.c_void_p] * len(addresses), *[ctypes.c_int] * len(numbers))
        cuda.check(driver.cuLaunchKernel(self._function, *grid, 1, threads, 1, 1, 0, stream, arguments, 0))
