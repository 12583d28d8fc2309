"""Turn PyTorch, TensorFlow and ONNX models into validated TensorRT engines, from Python or versioned with DVC.

Importing this package imports no framework, and no ONNX. docs/api.md lists the public API.
"""

import importlib
from typing import TYPE_CHECKING

from pipeline.version import __version__

__all__ = ["Result", "Verdict", "__version__", "accelerate", "attach", "optimize"]

_HOMES = {
    "accelerate": "api.accelerating",
    "attach": "apps.attaching",
    "optimize": "api.optimizing",
    "Result": "api.optimizing",
    "Verdict": "results",
}

if TYPE_CHECKING:
    from pipeline.api.accelerating import accelerate
    from pipeline.api.optimizing import Result, optimize
    from pipeline.apps.attaching import attach
    from pipeline.results import Verdict
else:

    def __getattr__(name: str) -> object:
        """Import these on first use, as a server needs only `pipeline.runtime` and its few dependencies."""
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
