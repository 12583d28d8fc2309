# Run `python train.py` first, or point `source`, `data` and `labels` at your own.
models:
  shapes:
    framework: torch
    source: models/shapes.pt
    task: detection
    data: data/images
    labels: data/labels
    images: {size: 128, resize: letterbox, layout: nchw, scale: 0.00392156863}
    dims:
      batch: {min: 1, opt: 1, max: 8}

defaults:
  postprocess: {nms: {layout: yolov8, max_detections: 30}}
  validate: {metric: coco, max_metric_drop: 0.01}

engines:
  shapes-fp16: {model: shapes, precision: fp16}
  # RTX builds int8 convolutions only from 1.7 on. With that, `backend` and `optional` can go.
  shapes-int8: {model: shapes, precision: int8, backend: tensorrt, optional: true}
