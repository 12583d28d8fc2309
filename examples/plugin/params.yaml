models:
  mlp:
    framework: torch
    source: models/mlp.py:build
    data: models/mlp.py:samples

defaults:
  backend: tensorrt  # TensorRT-RTX has no plugin layers
  plugins: [models/libsquared_relu.so]

engines:
  mlp-fp32:
    model: mlp
  mlp-fp16:
    model: mlp
    precision: fp16
    repair: false  # repair runs the graph on the CPU, which has no plugins
