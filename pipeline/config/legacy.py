"""The model formats that TensorRT 10 dropped, and the way from each to ONNX."""

from pathlib import Path

UFF = (
    "TensorRT 10 dropped UFF, and nothing converts it. Start from the TensorFlow model that it was made from: "
    "`trt-pipeline init DIR --from frozen.pb` (or a SavedModel or Keras file)."
)
CAFFE = (
    "TensorRT 10 dropped its Caffe parser. Convert the model to ONNX (`pip install caffe2onnx`, then "
    "`python -m caffe2onnx.convert --prototxt net.prototxt --caffemodel net.caffemodel --onnx model.onnx`), "
    "and run `trt-pipeline convert model.onnx -o model.trt`."
)
_BY_SUFFIX = {".uff": UFF, ".caffemodel": CAFFE, ".prototxt": CAFFE}


def migration(path: Path) -> str | None:
    return _BY_SUFFIX.get(path.suffix.lower())
