"""One module per framework, each offering load, run and export."""

import importlib
import os
from typing import cast

from pipeline.errors import require
from pipeline.sources.base import Framework


def named(framework: str) -> Framework:
    """Import a framework's module, and with it the framework."""
    if framework == "tensorflow":
        quiet_tensorflow()
    if framework != "onnx":
        require(framework, extra=framework)
    return cast(Framework, importlib.import_module(f"pipeline.sources.{framework}"))


def quiet_tensorflow() -> None:
    """Keep TensorFlow's start-up notices out of the log, unless the user has asked for them."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
