defaults: {repair: false}

models:
  digits:
    framework: torch
    source: ../../models/digits.py:build
    data: ../../models/digits.py:samples
    outputs: [logits]
    dims: {batch: 40}
  resnet50:
    framework: torch
    source: hf://microsoft/resnet-50
    revision: 34c2154c194f829b11125337b98c8f5f9965ff19
    data: ../../examples/resnet50/models/crops.py:samples
    dims: {batch: 8}
  distilbert:
    framework: torch
    source: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
    revision: 714eb0fa89d2f80546fda750413ed43d93601a13
    data: ../../examples/distilbert/models/sentences.py:samples
    deps: [../../examples/distilbert/models/sentences.txt]
    inputs: &tokens
      input_ids: {shape: [batch, sequence]}
      attention_mask: {shape: [batch, sequence]}
    dims: {batch: 4}
  t5:
    framework: torch
    source: ../../examples/t5/models/prompts.py:build
    data: ../../examples/t5/models/prompts.py:samples
    deps: [../../examples/t5/models/sentences.txt]
    inputs: *tokens
    dims: {batch: 8}

engines:
  digits-fp16: {model: digits, precision: fp16}
  digits-bf16: {model: digits, precision: bf16}
  resnet50-fp16: {model: resnet50, precision: fp16}
  resnet50-bf16: {model: resnet50, precision: bf16}
  resnet50-fp8: {model: resnet50, precision: fp8}
  distilbert-fp16: {model: distilbert, precision: fp16}
  distilbert-fp16-repaired: {model: distilbert, precision: fp16, repair: cpu}
  distilbert-bf16: {model: distilbert, precision: bf16}
  distilbert-int8: {model: distilbert, precision: int8, calibration: {method: max}}
  distilbert-fp8: {model: distilbert, precision: fp8, calibration: {method: max}}
  t5-fp16: {model: t5, precision: fp16}
  t5-fp16-repaired: {model: t5, precision: fp16, repair: cpu}
  t5-bf16: {model: t5, precision: bf16}
