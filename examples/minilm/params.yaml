models:
  minilm:
    framework: onnx
    source: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    revision: 751bff37182d3f1213fa05d7196b954e230abad9
    data: models/queries.py:samples
    dims:
      batch: {min: 1, opt: [1, 8], max: 16}
      sequence_length: {min: 4, opt: 16, max: 128}

engines:
  minilm-fp16:
    model: minilm
    precision: fp16
    validate: {min_cosine: 0.9999}
