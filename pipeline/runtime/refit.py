"""Put the weights of an ONNX file into a loaded engine."""

from pathlib import Path
from typing import Any

from pipeline.errors import EngineError
from pipeline.runtime.trt import Backend, clean_message

WEIGHTS = "weights.onnx"  # beside a stripped engine
# TensorRT 8.6 reads the constant inputs of these as settings of a layer, which stay as they were built.
_NOT_WEIGHTS = ("Clip", "Dropout", "Pad", "Range", "Resize")


def apply(backend: Backend, engine: Any, path: Path) -> None:
    if not hasattr(backend.api, "OnnxParser"):
        raise EngineError(
            f"This {backend} is the lean runtime, which cannot read weights from ONNX. Install `tensorrt`."
        )
    refitter = backend.api.Refitter(engine, backend.logger)
    refit = _with_parser if hasattr(backend.api, "OnnxParserRefitter") else _by_name
    if cause := refit(backend, refitter, path):
        raise EngineError(
            f"The weights in {path} do not fit the engine: {cause} "
            "Give the precision stage's graph of the same architecture and settings."
        )


def _with_parser(backend: Backend, refitter: Any, path: Path) -> str | None:
    reader = backend.api.OnnxParserRefitter(refitter, backend.logger)
    if reader.refit_from_file(str(path)) and refitter.refit_cuda_engine():
        return None
    return (
        " ".join(clean_message(reader.get_error(n).desc()) for n in range(reader.num_errors)) or backend.take_errors()
    )


def _by_name(backend: Backend, refitter: Any, path: Path) -> str | None:
    """TensorRT 8.6 has no reader of ONNX weights. Its engines are weakly typed, and were built from float32."""
    try:
        import onnx
    except ImportError:
        raise EngineError(f"Refitting with {backend} needs ONNX: pip install onnx") from None
    graph = onnx.load(path).graph
    used = {name for node in graph.node if node.op_type not in _NOT_WEIGHTS for name in node.input}
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name in used}
    weights = {name: array.astype("float32").ravel() for name, array in arrays.items() if array.dtype.kind == "f"}
    for name in sorted(weights.keys() - set(refitter.get_all_weights())):
        return f"it has no weight '{name}', or {backend} has merged that with others."
    taken = all(refitter.set_named_weights(name, backend.api.Weights(array)) for name, array in weights.items())
    return None if taken and refitter.refit_cuda_engine() else backend.take_errors()
