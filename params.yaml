# yaml-language-server: $schema=docs/params.schema.json
models:
  digits:
    framework: torch
    source: models/digits.py:build
    data: models/digits.py:samples
    outputs: [logits]
    dims:
      batch: {min: 1, opt: [1, 32], max: 64}
    deploy: digits-fp16
  digits-keras:
    framework: tensorflow
    source: models/digits_keras.py:build
    data: models/digits_keras.py:samples
    dims:
      batch: {min: 1, opt: [1, 32], max: 64}
    deploy: digits-keras-fp16

engines:
  digits-fp32:
    model: digits
  digits-fp16:
    model: digits
    precision: fp16
  digits-keras-fp32:
    model: digits-keras
  digits-keras-fp16:
    model: digits-keras
    precision: fp16
