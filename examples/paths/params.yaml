defaults: {precision: fp16}

models:
  digits:
    framework: torch
    source: ../../models/digits.py:build
    data: ../../models/digits.py:samples
    outputs: [logits]
    dims:
      batch: {min: 1, opt: [1, 32], max: 64}

engines:
  digits-onnx:
    model: digits
  digits-network:
    model: digits
    path: network
    network: models/digits_layers.py:fill
  digits-torch-tensorrt:
    model: digits
    path: torch-tensorrt
    require_full: true
    optional: true # it needs a GPU, and torch-tensorrt or torch-tensorrt-rtx
