models:
  whisper-encoder:
    framework: torch
    source: models/encoder.py:build
    data: models/encoder.py:samples
    dims:
      batch: {min: 1, opt: 1, max: 4}

engines:
  whisper-encoder-fp16:
    model: whisper-encoder
    precision: fp16
