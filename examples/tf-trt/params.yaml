models:
  digits-keras:
    framework: tensorflow
    source: ../../models/digits_keras.py:build
    data: ../../models/digits_keras.py:samples

engines:
  digits-tf-trt:
    model: digits-keras
    path: tf-trt
    precision: fp16
    python: ../../.venv-tf-trt # `make tf-trt` creates it
