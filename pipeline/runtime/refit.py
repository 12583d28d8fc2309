"""Put the weights of an ONNX file into a loaded engine."""

from pathlib import Path
from typing import Any

from pipeline.errors import EngineError
from pipeline.runtime.trt import Backend, clean_message

WEIGHTS = "weights.onnx"  # beside a stripped engine


def apply(backend: Backend, engine: Any, path: Path) -> None:
    if not hasattr(backend.api, "OnnxParserRefitter"):
        raise EngineError(
            f"This {backend} is the lean runtime, which cannot read weights from ONNX. Install `tensorrt`."
        )
    refitter = backend.api.Refitter(engine, backend.logger)
    reader = backend.api.OnnxParserRefitter(refitter, backend.logger)
    if not (reader.refit_from_file(str(path)) and refitter.refit_cuda_engine()):
        cause = " ".join(clean_message(reader.get_error(n).desc()) for n in range(reader.num_errors))
        raise EngineError(
            f"The weights in {path} do not fit the engine: {cause or backend.take_errors()} "
            "Give the precision stage's graph of the same architecture and settings."
        )
