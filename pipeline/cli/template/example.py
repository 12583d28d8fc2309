"""A small edge detector that needs no framework. Replace it with your own model in params.yaml."""

from collections.abc import Iterator

import numpy as np
import onnx
from numpy.typing import NDArray

GRAPH = """
<ir_version: 10, opset_import: ["": 17]>
edges (float[batch, 1, 32, 32] image) => (float[batch, 2, 30, 30] edges) {
    gradients = Conv(image, sobel)
    edges = Abs(gradients)
}
"""


def build() -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    across = np.outer([1, 2, 1], [-1, 0, 1]).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.stack([across, across.T])[:, None], "sobel"))
    return model


def samples() -> Iterator[dict[str, NDArray[np.float32]]]:
    """Yield feeds: arrays by input name. These are discs of growing size."""
    distance = np.hypot(*(np.mgrid[:32, :32] - 15.5))
    discs = np.clip(np.linspace(3, 14, 16)[:, None, None] - distance, 0, 1)
    yield {"image": discs[:, None].astype(np.float32)}
