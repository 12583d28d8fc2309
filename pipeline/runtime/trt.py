"""The one module that imports TensorRT. It collects the log, and covers API changes between releases."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from pipeline import backends
from pipeline.backends import release, tensorrt
from pipeline.console import is_verbose
from pipeline.errors import EngineError, printable, summary

__all__ = ["MODULES", "TITLES", "Backend", "clean_message", "install_command", "load", "load_any_tensorrt", "release"]

MODULES = {spec.name: spec.module for spec in reversed(backends.every())}
TITLES = {name: backends.named(name).title for name in MODULES}
_BACKENDS: dict[int, Backend] = {}  # by module. Threads may load it at once, and TensorRT takes only one logger
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}


def install_command(backend: str, version: str | None = None) -> str:
    return backends.named(backend).install_command(version)


def clean_message(message: str) -> str:
    """Drop what only TensorRT's own developers can use from one of its messages."""
    lines = [line for line in message.splitlines() if "catchCudaError" not in line or "out of memory" in line]
    return re.sub(r"\s+In \w+ at /\S+?:\d+", "", " ".join(lines)).strip()


class Backend:
    """An imported TensorRT, and the messages that it has logged."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.spec = name, backends.named(name)
        self.api = module
        self.version: str = module.__version__
        self._errors: deque[str] = deque(maxlen=20)
        self._warnings: deque[str] = deque(maxlen=200)
        title = self.spec.title
        logs = {
            int(module.ILogger.Severity.INTERNAL_ERROR): self._errors,
            int(module.ILogger.Severity.ERROR): self._errors,
            int(module.ILogger.Severity.WARNING): self._warnings,
        }

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if (log := logs.get(int(severity))) is not None:
                    log.append(message)
                if is_verbose():
                    print(printable(f"[{title}] [{severity.name}] {message}"), file=sys.stderr)

        self.logger = Logger()

    def __str__(self) -> str:
        return f"{self.spec.title} {self.version}"

    def take_errors(self) -> str:
        """Return and forget the logged errors, less the driver complaint that follows each one without a GPU."""
        return self.logged_errors() or "TensorRT gave no reason."

    def logged_errors(self) -> str:
        """The same, but empty where there are none."""
        return "\n".join(self._take(self._errors))

    def take_warnings(self) -> list[str]:
        return self._take(self._warnings)

    @staticmethod
    def _take(log: deque[str]) -> list[str]:
        messages = list(log)
        log.clear()
        return list(dict.fromkeys(filter(None, map(clean_message, messages))))

    def dtype_name(self, dtype: Any) -> str | None:
        """Return NumPy's name for a TensorRT type, where it has one."""
        return _DTYPES.get(dtype.name)

    def dtype(self, name: str) -> Any:
        """Return the TensorRT type that NumPy calls so."""
        own = {numpy: own for own, numpy in _DTYPES.items()}[name]
        return getattr(self.api.DataType, own, self.api.DataType.INT32)  # TensorRT 8.6 has no int64

    def create_builder(self) -> Any:
        self.spec.register_plugins(self.api, self.logger)
        try:
            return self.api.Builder(self.logger)
        except (TypeError, RuntimeError):  # the bindings' report of a null builder
            raise EngineError(f"{self} cannot start its builder here: {self.take_errors()}") from None

    @property
    def has_strong_typing(self) -> bool:
        flags = self.api.NetworkDefinitionCreationFlag
        return hasattr(flags, "STRONGLY_TYPED") or not hasattr(flags, "EXPLICIT_PRECISION")

    def create_network(self, builder: Any, strongly_typed: bool = True) -> Any:
        """Create a network. The value of the flag for strong types differs by release, and is the default in some."""
        flags = self.api.NetworkDefinitionCreationFlag
        if not self.has_strong_typing:  # such a release has an implicit batch axis by default
            return builder.create_network(1 << int(flags.EXPLICIT_BATCH))
        flag = getattr(flags, "STRONGLY_TYPED", None)
        return builder.create_network(1 << int(flag) if strongly_typed and flag is not None else 0)

    @property
    def profile_sharing(self) -> Any:
        """The preview feature without which only one execution context can use a profile; None from TensorRT 10 on."""
        return None if self.has_strong_typing else self.api.PreviewFeature.PROFILE_SHARING_0806

    def select_profile(self, context: Any, profile: int, stream: int) -> bool:
        """Some releases report a failure with False, and others raise."""
        try:
            return context.active_optimization_profile == profile or bool(
                context.set_optimization_profile_async(profile, stream)
            )
        except RuntimeError:
            return False

    def profile_values(self, engine: Any, profile: int, name: str) -> Any:
        """Return the min, opt and max values of an input that sets a shape."""
        if hasattr(engine, "get_tensor_profile_values"):
            return engine.get_tensor_profile_values(profile, name)
        # TensorRT 8.6's bindings give only the first value of each. It checks the others itself, on each call.
        low, tuned, high = map(list, engine.get_profile_shape_input(profile, name))
        lacking = math.prod(engine.get_tensor_shape(name)) - len(low)
        return low + [0] * lacking, tuned + tuned[-1:] * lacking, high + [2**31 - 1] * lacking

    def create_runtime(self, options: Mapping[str, Any]) -> Any:
        """Create a runtime for an engine that was built with these options."""
        self.spec.register_plugins(self.api, self.logger)
        try:
            runtime = self.api.Runtime(self.logger)
        except (TypeError, RuntimeError):
            raise EngineError(f"{self} cannot start its runtime here: {self.take_errors()}") from None
        if options.get("version_compatible"):
            runtime.engine_host_code_allowed = True  # such an engine holds the lean runtime that built it
        if "dla" in options:
            runtime.DLA_core = options["dla"].get("core", 0)
        return runtime

    def stream_weights(self, engine: Any, budget: int) -> None:
        """Keep only so many bytes of the weights on the GPU. No context may exist yet."""
        engine.weight_streaming_budget_v2 = min(budget, engine.streamable_weights_size)

    def context_factory(self, engine: Any) -> tuple[Callable[[], Any], Any]:
        return self.spec.context_factory(self.api, engine)

    def scratch_size(self, engine: Any) -> int:
        """Return the scratch memory that the engine's largest profile needs."""
        return int(
            engine.device_memory_size_v2 if hasattr(engine, "device_memory_size_v2") else engine.device_memory_size
        )

    def set_scratch(self, context: Any, address: int, size: int) -> None:
        if hasattr(context, "set_device_memory"):
            context.set_device_memory(address, size)
        else:  # up to TensorRT 10.0
            context.device_memory = address

    def can_capture(self, context: Any, stream: int) -> bool:
        """Whether a CUDA graph may be tried. Only RTX knows beforehand."""
        return not hasattr(context, "is_stream_capturable") or bool(context.is_stream_capturable(stream))


@functools.cache
def load(name: str) -> Backend:
    """Import a backend by its name in params.yaml."""
    return _load(spec := backends.named(name), spec.module)


@functools.cache
def load_any_tensorrt(name: str = tensorrt.SPEC.name) -> Backend:
    """Import a backend, or else its lean runtime, which is enough for a version-compatible engine."""
    spec = backends.named(name)
    if spec.lean_module and not importlib.util.find_spec(spec.module) and importlib.util.find_spec(spec.lean_module):
        return _load(spec, spec.lean_module)
    return load(name)


def _load(spec: backends.BackendSpec, module_name: str) -> Backend:
    try:
        module = importlib.import_module(module_name)
    except (ImportError, OSError) as error:
        raise EngineError(
            f"{spec.title} cannot be imported ({summary(error)}). Install it: {spec.install_command()}"
        ) from None
    if release(module.__version__) < spec.oldest:
        oldest = ".".join(map(str, spec.oldest))
        raise EngineError(
            f"{spec.title} {module.__version__} is too old; {oldest} or later is needed: "
            f"{spec.install_command()} --upgrade"
        )
    return _BACKENDS.setdefault(id(module), Backend(spec.name, module))
