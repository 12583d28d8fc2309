"""`task: detection`: a detector from the hub, or a checkpoint of Ultralytics with its boxes decoded and no NMS."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import torch

from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.detection import yolo_checkpoint
from pipeline.errors import BadSetting
from pipeline.tasks import pretrained
from pipeline.tasks.pretrained import dataset as dataset
from pipeline.user import code


class Yolo(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network.float().eval().fuse(verbose=False)
        head = network.model[-1]
        head.export = head.dynamic = True  # it then returns one tensor, and keeps no anchors between calls
        head.format = "onnx"

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"predictions": self.network(images)}


def model(settings: SourceSettings) -> pretrained.Model:
    if locations.is_pretrained(settings.source):
        return pretrained.model(settings)
    try:
        library = importlib.import_module("ultralytics")
    except ImportError:
        problem = "this is a checkpoint of Ultralytics, which we do not install, as it has its own licence."
        raise BadSetting(("source",), f"{problem} Run `pip install ultralytics`.") from None
    with code.blaming(f"Loading {settings.source} with Ultralytics"):
        path = Path(settings.source)
        network = library.YOLO(path).model if settings.trust_code else yolo_checkpoint.network(path)
        task = importlib.import_module("ultralytics.nn.tasks").guess_model_task(network)
    if task != "detect":
        raise BadSetting(("task",), f"the model is for '{task}'. Export it to ONNX with Ultralytics, and give that.")
    return Yolo(network), None
