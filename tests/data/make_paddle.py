"""Write paddle.onnx and paddle.npz. Run it in this folder, with `paddlepaddle` and `paddle2onnx` installed."""

import numpy as np
import paddle
from paddle import nn

paddle.seed(0)
model = nn.Sequential(
    nn.Conv2D(3, 4, 3),
    nn.BatchNorm2D(4),
    nn.Hardswish(),
    nn.AdaptiveAvgPool2D(1),
    nn.Flatten(),
    nn.Linear(4, 5),
    nn.Softmax(),
)
model.eval()
paddle.onnx.export(model, "paddle", [paddle.static.InputSpec([None, 3, 6, 6], "float32", "image")], opset_version=11)
feed = np.random.default_rng(0).standard_normal((4, 3, 6, 6), np.float32)
np.savez("paddle.npz", image=feed, scores=model(paddle.to_tensor(feed)).numpy())
