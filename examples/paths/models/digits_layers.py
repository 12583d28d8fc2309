"""The digits CNN, layer by layer in TensorRT's own API."""

from typing import Any

import numpy as np

EPSILON = 1e-5  # PyTorch's default for batch normalisation


def fill(network: Any, inputs: dict[str, Any], weights: dict[str, Any], trt: Any) -> dict[str, Any]:
    """`weights` is the state dict. Its floats, and those of `inputs`, are in the engine's precision."""

    def convolve(x: Any, kernel: Any, bias: Any) -> Any:
        layer = network.add_convolution_nd(x, len(kernel), kernel.shape[2:], kernel, bias)
        layer.padding_nd = (1, 1)
        return network.add_activation(layer.get_output(0), trt.ActivationType.RELU).get_output(0)

    def constant(array: Any) -> Any:
        return network.add_constant(array.shape, array).get_output(0)

    # The batch normalisation is folded into the convolution before it.
    gain = weights["1.weight"] / np.sqrt(weights["1.running_var"] + EPSILON)
    bias = (weights["0.bias"] - weights["1.running_mean"]) * gain + weights["1.bias"]
    x = convolve(inputs["image"], weights["0.weight"] * gain[:, None, None, None], bias)
    x = convolve(x, weights["3.weight"], weights["3.bias"])

    pool = network.add_pooling_nd(x, trt.PoolingType.MAX, (2, 2))
    pool.stride_nd = (2, 2)
    flatten = network.add_shuffle(pool.get_output(0))
    flatten.reshape_dims = (0, -1)

    plain, transposed = trt.MatrixOperation.NONE, trt.MatrixOperation.TRANSPOSE
    product = network.add_matrix_multiply(flatten.get_output(0), plain, constant(weights["7.weight"]), transposed)
    logits = network.add_elementwise(
        product.get_output(0), constant(weights["7.bias"][None]), trt.ElementWiseOperation.SUM
    )
    return {"logits": logits.get_output(0)}
