models:
  detr:
    framework: torch
    source: hf://facebook/detr-resnet-50
    revision: 1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b
    data: models/scenes.py:samples
    inputs:
      pixel_values: {shape: [batch, 3, height, width]}
    outputs: [logits, pred_boxes]
    dims:
      batch: {min: 1, opt: 1, max: 2}
      height: {min: 384, opt: 480, max: 640, step: 32}
      width: {min: 384, opt: 640, max: 768, step: 32}

engines:
  detr-fp16:
    model: detr
    precision: fp16
    # Most of DETR's 100 queries find nothing, and their boxes are noise. What it detects is compared instead.
    validate:
      compare: pipeline.checks.boxes:match
      compare_args: {layout: detr, min_score: 0.7}
