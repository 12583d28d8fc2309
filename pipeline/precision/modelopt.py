"""Import a part of ModelOpt, and keep its notices out of the log."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from pipeline.errors import PipelineError, import_without, install_extra, summary


@contextmanager
def quietly(part: str, precision: str) -> Iterator[Any]:
    """Yield `modelopt.onnx.<part>`. It logs a missing GPU as an error, and each integer operator as a warning."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        try:
            # With TensorRT, it takes the operators that are plugins there, such as RoiAlign, for custom ones.
            library = import_without(f"modelopt.onnx.{part}", hidden="tensorrt")
        except ImportError as error:
            raise PipelineError(
                f"{precision} needs ModelOpt, which cannot be imported ({summary(error)}). "
                f"It needs Python 3.11 to 3.14. {install_extra('quantize')}"
            ) from None
        if lief := sys.modules.get("lief"):  # it would list its objects at exit, where we skip the last collection
            lief.disable_leak_warning()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield library
    finally:
        logging.disable(before)
