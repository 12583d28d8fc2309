"""Labels and boxes, for one ImageNet photo of each class."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from torchvision import io
from torchvision.transforms import v2

from benchmarks.jobs import contest
from benchmarks.jobs.contest import Job, agreement
from pipeline.detection.final_boxes import iou
from pipeline.tasks.serving import Task

RESNET = "microsoft/resnet-50"
YOLO_SETTINGS: dict[str, Any] = {  # those that `init` writes
    "task": "detection",
    "images": {"size": 640, "resize": "letterbox", "layout": "nchw", "scale": 1 / 255},
    "postprocess": {"nms": {"layout": "yolov8"}},
}
_TORCHVISION = "PyTorch, with torchvision's GPU decoding"
_SCENES = 320


def files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.JPEG"))


def scenes(photos: Sequence[Path], folder: Path) -> list[Path]:
    """Draw the shapes that examples/yolo is trained on, over darkened photos."""
    folder.mkdir(parents=True, exist_ok=True)

    def draw(number: int) -> Path:
        random, path = np.random.default_rng(number), folder / f"{number:04}.jpg"
        image = Image.open(photos[number]).convert("RGB").resize((640, 480)).point(lambda level: level * 3 // 8)
        pen = ImageDraw.Draw(image)
        for _ in range(random.integers(1, 5)):
            (x, y), (w, h) = random.integers(0, (570, 410)), random.integers(20, 36, 2)
            shape = pen.rectangle if random.integers(2) else pen.ellipse
            shape((x, y, x + w, y + h), tuple(random.integers(128, 256, 3).tolist()))
        image.save(path, quality=90)
        return path

    with ThreadPoolExecutor() as pool:
        return list(pool.map(draw, range(_SCENES)))


def _decoder_alone(paths: Sequence[Path], task: Task) -> dict[str, contest.Call]:
    """Return nvImageCodec on bytes in memory, with as many decoders as the task has."""
    if not (decoders := task._open._on_gpu):  # type: ignore[union-attr]
        return {}
    lanes, contents = list(decoders._free.queue), [path.read_bytes() for path in paths]

    def share(number: int) -> None:
        own, lane = contents[number :: len(lanes)], lanes[number]
        for first in range(0, len(own), task._open.window):
            some = sorted(own[first : first + task._open.window], key=len, reverse=True)
            lane.decoders[0].decode(some, images=lane.images[: len(some)], cuda_stream=lane.stream.address)

    def run() -> None:
        with ThreadPoolExecutor(len(lanes)) as pool:
            list(pool.map(share, range(len(lanes))))

    return {"decoder": run}


def _on_gpu(paths: Sequence[Path], size: int) -> Iterator[list[torch.Tensor]]:
    for first in range(0, len(paths), size):
        contents = [io.read_file(str(path)) for path in paths[first : first + size]]
        yield io.decode_jpeg(contents, io.ImageReadMode.RGB, device=contest.GPU)


class _Photos(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, paths: Sequence[Path], crop: Callable[[Any], Any]) -> None:
        self._paths, self._crop = paths, crop

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return v2.functional.pil_to_tensor(self._crop(Image.open(self._paths[index]).convert("RGB")))  # type: ignore[no-any-return]


def classification(model: str, paths: list[Path]) -> list[Job]:
    net = transformers.AutoModelForImageClassification.from_pretrained(model).half().to(contest.GPU)
    net, processor = net.to(memory_format=torch.channels_last), transformers.AutoImageProcessor.from_pretrained(model)
    crop = v2.Compose([v2.Resize(256, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224)])
    normalise = v2.Normalize([255 * n for n in processor.image_mean], [255 * n for n in processor.image_std])

    @torch.inference_mode()
    def labels(batches: Any) -> list[str]:
        inputs = (normalise(batch.to(contest.GPU, non_blocking=True).to(net.dtype)) for batch in batches)
        best = [net(own.contiguous(memory_format=torch.channels_last)).logits.argmax(1) for own in inputs]
        return [net.config.id2label[number] for number in torch.cat(best).tolist()]

    def loaded(size: int) -> contest.Call:
        how = {"num_workers": os.cpu_count(), "pin_memory": True, "persistent_workers": True}
        return functools.partial(labels, torch.utils.data.DataLoader(_Photos(paths, crop), size, **how))  # type: ignore[arg-type]

    def decoded(size: int) -> contest.Call:
        return lambda: labels(torch.stack(list(map(crop, some))) for some in _on_gpu(paths, size))

    def check(ours: Any, theirs: list[str]) -> dict[str, float]:
        truth = np.array([net.config.id2label[number] for number in range(len(paths))])
        own = np.array([answer[0]["label"] for answer in ours])
        found = {"top1": 100 * (own == truth).mean(), "peer_top1": 100 * (truth == theirs).mean()}
        return agreement(
            {**found, "same_label": (own == theirs).mean()}, abs(found["top1"] - found["peer_top1"]) < 0.301
        )

    peers = {
        "eager PyTorch, with a DataLoader on all cores": {n: loaded(n) for n in (16, 32)},
        _TORCHVISION: {n: decoded(n) for n in (125, 250)},
    }
    alone = functools.partial(_decoder_alone, paths)
    return [Job("classify-jpeg", len(paths), lambda task: task.predict(paths), peers, check, alone)]


def detection(model: str, paths: list[Path]) -> list[Job]:
    from ultralytics import YOLO

    options = {"imgsz": 640, "half": True, "verbose": False, "device": torch.device(contest.GPU)}
    of_files, of_tensors = YOLO(model), YOLO(model)

    def predicted(size: int) -> contest.Call:
        return lambda: [
            own.boxes.data.cpu().numpy()
            for own in of_files.predict(paths[0].parent, batch=size, stream=True, **options)
        ]

    def decoded(size: int) -> contest.Call:
        """The scenes have one size, so this needs no letterbox."""
        from ultralytics.utils.nms import non_max_suppression

        net = of_tensors.model.fuse(verbose=False).to(contest.GPU).half().eval()

        @torch.inference_mode()
        def run() -> list[Any]:
            batches = (net(torch.stack(some).half() / 255) for some in _on_gpu(paths, size))
            return [own.float().cpu().numpy() for raw in batches for own in non_max_suppression(raw, 0.25, 0.7)]

        return run

    def check(ours: Any, theirs: Any) -> dict[str, float]:
        """Scores near the threshold may fall on either side, so only clear boxes must have their like."""
        numbers, matched = {name: number for number, name in of_files.names.items()}, []
        for answer, other in zip(ours, theirs, strict=True):
            own = np.array([[*each["box"], each["score"], numbers[each["label"]]] for each in answer]).reshape(-1, 6)
            for some, rest in ((own, other), (other, own)):
                for box in some[some[:, 4] > 0.5]:
                    matched.append(iou(box[:4], rest[rest[:, 5] == box[5], :4]).max(initial=0) > 0.7)
        return agreement({"clear_boxes": len(matched) / 2, "matched": np.mean(matched)}, np.mean(matched) > 0.98)

    peers = {
        "Ultralytics' predict": {n: predicted(n) for n in (16, 64)},
        _TORCHVISION: {n: decoded(n) for n in (32, 64)},
    }
    alone = functools.partial(_decoder_alone, paths)
    return [Job("detect-jpeg", len(paths), lambda task: task.predict(paths), peers, check, alone)]
