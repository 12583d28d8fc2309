"""Import a part of ModelOpt, and keep its notices out of the log."""

import importlib
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from pipeline.errors import PipelineError, summary


@contextmanager
def quietly(part: str, precision: str) -> Iterator[Any]:
    """Yield `modelopt.onnx.<part>`. It logs a missing GPU as an error, and each integer operator as a warning."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        try:
            library = importlib.import_module(f"modelopt.onnx.{part}")
        except ImportError as error:
            raise PipelineError(
                f"{precision} needs ModelOpt, which cannot be imported ({summary(error)}). "
                "Install trt-pipeline again with its dependencies, on Python 3.11 or later."
            ) from None
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield library
    finally:
        logging.disable(before)
