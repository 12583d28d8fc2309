"""Read and write ONNX files. Large weights stay on disk until they are needed."""

import functools
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from pipeline.config import legacy
from pipeline.errors import PipelineError
from pipeline.files import hash_file, hash_json, refuse_lfs_pointer
from pipeline.graph import edit

MODEL = "model.onnx"
# Above this the weights go into a second file. Protobuf stops at 2 GiB, and each tool copies a whole message.
LARGE_BYTES = 1 << 30
_NEWEST_IR_VERSION = 10  # that every supported ONNX Runtime and TensorRT reads


def load(path: Path) -> ir.Model:
    """Read a model. Weights in a second file are read when they are used, and that file may be a link.

    DVC and the hub both check files out as links into a cache, which onnx_ir's own reader refuses.
    """
    model = _parse(path)
    for value in edit.values(model):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            if Path(tensor.location).is_absolute() or ".." in Path(tensor.location).parts:
                raise PipelineError(
                    f"The model's weights are at '{tensor.location}', outside its folder. Save it again."
                )
            _check_whole(path.parent / tensor.location, tensor)
            read = functools.partial(_read, path.absolute().parent / tensor.location, tensor)
            value.const_value = ir.LazyTensor(read, tensor.dtype, tensor.shape, name=tensor.name)
    return model


def _check_whole(file: Path, tensor: ir.ExternalTensor) -> None:
    if not file.is_file():
        raise PipelineError(f"{file} holds the model's weights, and does not exist. Put it beside the model.")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        refuse_lfs_pointer(file)
        raise PipelineError(
            f"{file} is cut short: it ends inside the weight '{tensor.name}'. Fetch or export it again."
        )


def _read(file: Path, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    with file.open("rb") as stream:
        stream.seek(tensor.offset or 0)
        content = stream.read(tensor.nbytes)
    return ir.serde.deserialize_tensor(
        onnx.TensorProto(dims=tensor.shape.numpy(), data_type=int(tensor.dtype), raw_data=content)
    )


def load_into_memory(path: Path) -> ir.Model:
    """Read a model with all its weights, from a folder that is about to be deleted."""
    return ir.external_data.load_to_model(_parse(path))


def _parse(path: Path) -> ir.Model:
    if advice := legacy.migration(path):
        raise PipelineError(f"{path}: {advice}")
    try:
        model = ir.load(path.absolute(), format="protobuf")
    except DecodeError:
        model = None
    if model is None or not model.graph.outputs:
        refuse_lfs_pointer(path)
        raise PipelineError(f"{path} is not a whole ONNX model. Check `framework`, or export it again.")
    return model


def weights(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value.const_value for value in values if value.const_value is not None]


def external_files(path: Path) -> list[str]:
    """Return the files beside a model that hold its weights."""
    model = _parse(path)
    attributes = (attribute for node in model.graph.all_nodes() for attribute in node.attributes.values())
    tensors = [*weights(model), *(a.value for a in attributes if a.type == ir.AttributeType.TENSOR)]
    return sorted({str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)})


def is_large(model: ir.Model) -> bool:
    return sum(tensor.nbytes for tensor in weights(model)) > LARGE_BYTES


def save(model: ir.Model, path: Path) -> None:
    """Write one file, or two for a large model."""
    if is_large(model):
        save_weights_apart(model, path, 1024)
    else:
        ir.save(_readable(ir.external_data.load_to_model(model)), path)


def save_weights_apart(model: ir.Model, path: Path, above_bytes: int) -> None:
    """Write the larger weights to a second file. That is quicker to write and to read, as protobuf copies nothing."""
    ir.save(_readable(model), path, external_data=f"{path.name}.data", size_threshold_bytes=above_bytes)


def _readable(model: ir.Model) -> ir.Model:
    model.ir_version = min(max(model.ir_version, 7), _NEWEST_IR_VERSION)
    return model


def hashes(path: Path) -> dict[str, str]:
    """Return a manifest's hashes of a graph, and of its weights where they lie beside it."""
    weights = [hash_file(path.with_name(name)) for name in sorted(external_files(path))]
    return {"onnx": hash_file(path)} | ({"onnx_data": hash_json(weights)} if weights else {})
