"""Load TensorRT plugins from shared libraries and Python files. They are code, and run as it."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
import threading
from pathlib import Path

from pipeline.errors import EngineError, summary
from pipeline.files import hash_file
from pipeline.runtime.trt import Backend

# TensorRT's registry belongs to the process and takes a name once, so each content is loaded once and kept.
_loaded: dict[tuple[str, str], object] = {}
_lock = threading.Lock()


def load(backend: Backend, file: Path) -> None:
    key = backend.name, hash_file(file)
    with _lock:
        if key in _loaded:
            return
        backend.take_errors()
        try:
            held = _python(backend, file, key[1]) if file.suffix == ".py" else _library(backend, file.resolve())
        except Exception as error:
            raise EngineError(f"The plugin {file} cannot be loaded into {backend}: {summary(error)}") from error
        if complaint := backend.logged_errors():
            raise EngineError(f"{backend} refuses the plugin {file}: {complaint}")
        _loaded[key] = held


def _python(backend: Backend, file: Path, digest: str) -> object:
    """Import the file, and call its `register(trt)` if it has one. That suits every flavour of TensorRT."""
    spec = importlib.util.spec_from_file_location(f"_plugin_{digest}", file)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(file.read_bytes(), str(file), "exec"), vars(module))  # a loader would write into the engine's folder
    return module, module.register(backend.api) if hasattr(module, "register") else None


def _library(backend: Backend, file: Path) -> object:
    """Older libraries register their plugins as they load. Newer ones list them for TensorRT in `getCreators`."""
    library = ctypes.CDLL(str(file), mode=ctypes.RTLD_GLOBAL)
    lists_them = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    if lists_them and not backend.api.get_plugin_registry().load_library(str(file)):
        raise OSError(backend.take_errors())
    return library
