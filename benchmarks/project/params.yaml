# Stating the level spares `tune` a build a model: on RTX 1.4, level 5 gives the same engine.
defaults: {backend: rtx, precision: fp16, build: {tune: true, optimization_level: 3}}

models:
  resnet50:
    framework: torch
    source: models/nets.py:resnet50
    data: models/nets.py:images
    dims: &batches {batch: {min: 1, opt: [1, 16, 32], max: 32}}
  bert-base:
    framework: torch
    source: models/nets.py:bert
    data: models/nets.py:tokens
    outputs: [last_hidden_state]
    dims: *batches
  vit-b16:
    framework: torch
    source: models/nets.py:vit
    data: models/nets.py:images
    dims: {batch: {min: 1, opt: [1, 32], max: 32}}
  bert-mixed:
    framework: torch
    source: models/nets.py:bert
    data: models/nets.py:tokens
    outputs: [last_hidden_state]
    inputs:
      input_ids: {shape: [batch, sequence]}
      attention_mask: {shape: [batch, sequence]}
    dims: {batch: 1, sequence: {min: 8, opt: [32, 64, 128], max: 128}}

engines:
  resnet50: {model: resnet50}
  resnet50-fp16-io: {model: resnet50, io: fp16, dims: {batch: {min: 16, opt: [16, 32]}}}
  bert-base: {model: bert-base}
  bert-base-fp8: {model: bert-base, precision: fp8, repair: false, dims: {batch: 32}}
  vit-b16: {model: vit-b16}
  bert-mixed: {model: bert-mixed, build: {tune: false}}
