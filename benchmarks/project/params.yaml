# Stating these two spares `tune` three builds a model: on RTX 1.4 their other values give the same engine.
defaults: {precision: fp16, build: {tune: true, optimization_level: 3, aux_streams: 0}}

models:
  resnet50:
    framework: torch
    source: models/nets.py:resnet50
    data: models/nets.py:images
    dims: &batches {batch: {min: 1, opt: [1, 32], max: 32}}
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
    dims: *batches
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
  bert-base: {model: bert-base}
  vit-b16: {model: vit-b16}
  bert-mixed: {model: bert-mixed, build: {tune: false}}
