"""Read and write ONNX files. Large weights stay on disk until they are needed."""

from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from pipeline.config import legacy
from pipeline.errors import PipelineError

MODEL = "model.onnx"
# Above this the weights go into a second file. Protobuf stops at 2 GiB, and each tool copies a whole message.
LARGE_BYTES = 1 << 30
_NEWEST_IR_VERSION = 10  # that every supported ONNX Runtime and TensorRT reads


def load(path: Path) -> ir.Model:
    if advice := legacy.migration(path):
        raise PipelineError(f"{path}: {advice}")
    try:
        model = ir.load(path.absolute(), format="protobuf")
    except DecodeError:
        model = None
    if model is None or not model.graph.outputs:
        with path.open("rb") as file:
            pointer = file.read(16).startswith(b"version https")
        fix = "It is a Git LFS pointer: run `git lfs pull`." if pointer else "Check `framework`, or export it again."
        raise PipelineError(f"{path} is not a whole ONNX model. {fix}")
    return model


def weights(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value.const_value for value in values if value.const_value is not None]


def external_files(model: ir.Model) -> list[str]:
    """Return the files beside a model that hold its weights."""
    attributes = (attribute for node in model.graph.all_nodes() for attribute in node.attributes.values())
    tensors = [*weights(model), *(a.value for a in attributes if a.type == ir.AttributeType.TENSOR)]
    return sorted({str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)})


def is_large(model: ir.Model) -> bool:
    return sum(tensor.nbytes for tensor in weights(model)) > LARGE_BYTES


def save(model: ir.Model, path: Path) -> None:
    """Write one file, or two for a large model."""
    model.ir_version = min(max(model.ir_version, 7), _NEWEST_IR_VERSION)
    if is_large(model):
        ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024)
    else:
        ir.external_data.load_to_model(model)
        ir.save(model, path)
