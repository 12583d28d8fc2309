"""`task: detection`: a detector from the hub, or a checkpoint of Ultralytics with its boxes decoded and no NMS."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.data import images
from pipeline.data.interface import Interface
from pipeline.detection import yolo_checkpoint
from pipeline.errors import BadSetting
from pipeline.tasks import own_call, pretrained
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
    return Yolo(_network(settings)), None


def _network(settings: SourceSettings) -> Any:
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
    return network


def described(settings: SourceSettings) -> dict[str, Any]:
    """Return the manifest's `task` for a checkpoint."""
    names = _network(settings).names
    return {"name": settings.task, "labels": [names[number] for number in range(len(names))]}


def library_call(settings: SourceSettings, interface: Interface, on_gpu: bool) -> own_call.LibraryCall:
    if locations.is_pretrained(settings.source):
        return pretrained.library_call(settings, interface, on_gpu)
    # `YOLO(file).predict` runs this predictor, but would unpickle the file first.
    options = {"imgsz": interface.images["size"], "rect": False, "mode": "predict", "save": False, "verbose": False}
    options |= {"device": None, **({"half": True} if on_gpu else {"conf": own_call.LEAST_SCORE})}
    predictor = importlib.import_module("ultralytics.models.yolo.detect").DetectionPredictor(overrides=options)
    predictor.args.device = torch.device("cuda:0" if on_gpu else "cpu")  # given a name, it would hide the other GPUs
    predictor.setup_model(_network(settings).float().eval(), verbose=False)

    def call(files: Sequence[Path]) -> list[Any]:
        batches = own_call.in_batches(files, own_call.BATCH if on_gpu else 1)
        results = (own for some in batches for own in predictor([images.opened(file, "RGB") for file in some]))
        return [
            [{"label": own.names[int(row[5])], "score": row[4], "box": row[:4]} for row in own.boxes.data.tolist()]
            for own in results
        ]

    return own_call.LibraryCall("Ultralytics' `predict`", call)
