"""Ask one question in a process of its own, so that a library which crashes takes nothing else with it."""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, summary

_MARK = "trt-pipeline probe: "
_HOME = Path(__file__).parents[2]  # in the user's folder, a pipeline.py of theirs would be run instead
_SECONDS = 600
_CAPABILITY = (75, 76)  # the device attributes that hold its major and minor number


def ask(module: str, function: str, *arguments: str) -> dict[str, Any]:
    """Return what a function gives, or its `error`."""
    command = [sys.executable, "-m", __name__, module, function, *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, check=False, cwd=_HOME
        )
    except subprocess.TimeoutExpired:
        return {"error": f"it did not answer within {_SECONDS} s"}
    if not done.returncode and _MARK in done.stdout:
        return dict(json.loads(done.stdout.rpartition(_MARK)[2].splitlines()[0]))
    how = signal.Signals(-done.returncode).name if done.returncode < 0 else f"code {done.returncode:#x}"
    return {"error": ": ".join([f"it ends the process with {how}", *done.stderr.strip().splitlines()[-1:]])}


def library(name: str) -> dict[str, Any]:
    module = importlib.import_module(name)
    return {"version": getattr(module, "__version__", None), "cuda": module.version.cuda if name == "torch" else None}


def driver() -> dict[str, Any]:
    """Use no bindings, as those may be what is broken."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return {}
    number, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    cuda.cuDriverGetVersion(ctypes.byref(number))
    found: dict[str, Any] = {"cuda": f"{number.value // 1000}.{number.value % 1000 // 10}", "gpus": []}
    if status := cuda.cuInit(0):
        text = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(text))
        return found | {"error": (text.value or b"").decode() or f"error {status}"}
    cuda.cuDeviceGetCount(ctypes.byref(number))
    for index in range(number.value):
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        parts = []
        for attribute in _CAPABILITY:
            cuda.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
            parts.append(str(number.value))
        found["gpus"].append({"name": name.value.decode(), "compute_capability": ".".join(parts)})
    return found


def _answer(module: str, function: str, *arguments: str) -> None:
    try:
        answer = getattr(importlib.import_module(module), function)(*arguments)
    except Exception as error:
        answer = {"error": str(error) if isinstance(error, PipelineError) else summary(error)}
    print(f"{_MARK}{json.dumps(answer)}", flush=True)


if __name__ == "__main__":
    _answer(*sys.argv[1:])
