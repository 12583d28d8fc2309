# Full TensorRT times its kernels for minutes for each profile, so each engine here has one.
defaults: {backend: tensorrt, precision: fp16, build: {tune: true, optimization_level: 3, workspace: 8GiB}}

models:
  resnet50:
    framework: torch
    source: ../project/models/nets.py:resnet50
    data: ../project/models/nets.py:images
    dims: {batch: {min: 1, opt: [1, 32], max: 32}}

engines:
  resnet50-fp16-1: {model: resnet50, dims: {batch: 1}}
  resnet50-fp16-32: {model: resnet50, dims: {batch: 32}}
  resnet50-fp16-io-32: {model: resnet50, dims: {batch: 32}, io: fp16}
  resnet50-int8-32: {model: resnet50, dims: {batch: 32}, precision: int8}
