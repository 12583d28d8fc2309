models:
  t5-encoder:
    framework: torch
    source: models/prompts.py:build
    data: models/prompts.py:samples
    deps: [models/sentences.txt]
    inputs:
      input_ids: {shape: [batch, sequence]}
      attention_mask: {shape: [batch, sequence]}
    dims:
      batch: {min: 1, opt: 8, max: 8}
      sequence: {min: 8, opt: 32, max: 64}

engines:
  # With `repair: false` every node is fp16, and this engine fails.
  t5-encoder-fp16:
    model: t5-encoder
    precision: fp16
