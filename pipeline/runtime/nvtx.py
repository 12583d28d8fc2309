"""Named ranges for NVIDIA's profilers. Set TRT_PIPELINE_NVTX=1 before the import to turn them on."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pipeline.errors import require

_library: Any = require("nvtx", extra="nvtx") if os.environ.get("TRT_PIPELINE_NVTX", "") not in ("", "0") else None
_NOTHING = nullcontext()


def span(name: str) -> AbstractContextManager[Any]:
    return _library.annotate(name, domain="trt-pipeline") if _library else _NOTHING
