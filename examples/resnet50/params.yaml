models:
  resnet50:
    framework: torch
    source: hf://microsoft/resnet-50
    revision: 34c2154c194f829b11125337b98c8f5f9965ff19
    data: models/crops.py:samples
    dims:
      batch: {min: 1, opt: [1, 32], max: 32}

engines:
  resnet50-fp16:
    model: resnet50
    precision: fp16
