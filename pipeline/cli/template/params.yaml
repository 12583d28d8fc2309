models:
  example:
    framework: onnx                    # torch | tensorflow | onnx
    source: models/example.py:build    # a function that returns the model, or a model file
    data: models/example.py:samples    # a function that yields feeds, an .npz, or a folder
    dims:
      batch: {min: 1, opt: [1, 8], max: 16}
    deploy: example-fp16               # the engine that is packaged

engines:
  example-fp32:
    model: example
  example-fp16:
    model: example
    precision: fp16
