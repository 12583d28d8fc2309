models:
  sentiment:
    framework: torch
    source: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
    revision: 714eb0fa89d2f80546fda750413ed43d93601a13
    data: models/sentences.py:samples
    deps: [models/sentences.txt]
    inputs:
      input_ids: {shape: [batch, sequence]}
      attention_mask: {shape: [batch, sequence]}
    dims:
      batch: {min: 1, opt: [1, 8], max: 16}
      sequence: {min: 4, opt: 32, max: 128}

engines:
  # Unrepaired, fp16 can miss the default tolerance on a sentence near the decision boundary.
  sentiment-fp16:
    model: sentiment
    precision: fp16
