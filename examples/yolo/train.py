"""Draw labelled shapes, and train a YOLOv8n to find them. This stands in for your own training."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from ultralytics import YOLO

SIZE = 128
CLASSES = ("box", "disc", "triangle")


def draw(folder: Path, count: int, seed: int) -> None:
    """Write images, and their labels in YOLO's format."""
    random = np.random.default_rng(seed)
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        width, height = map(int, random.permutation([SIZE * 2, SIZE * 3 // 2]))
        image = Image.fromarray(random.integers(0, 96, (height, width, 3), np.uint8))
        pen, rows = ImageDraw.Draw(image), []
        for label in random.integers(0, len(CLASSES), random.integers(1, 5)):
            w, h = map(int, random.integers(SIZE // 4, SIZE // 2, 2))
            x, y = int(random.integers(width - w)), int(random.integers(height - h))
            colour = tuple(map(int, random.integers(128, 256, 3)))
            if CLASSES[label] == "triangle":
                pen.polygon([(x, y + h), (x + w, y + h), (x + w // 2, y)], colour)
            else:
                (pen.rectangle if CLASSES[label] == "box" else pen.ellipse)((x, y, x + w, y + h), colour)
            rows.append(f"{label} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n")
        image.save(folder / "images" / f"{number:04}.png")
        (folder / "labels" / f"{number:04}.txt").write_text("".join(rows), encoding="utf-8")


def main() -> None:
    here = Path(__file__).parent
    draw(here / "data", 200, seed=0)
    with tempfile.TemporaryDirectory() as name:
        draw(Path(name, "train"), 640, seed=1)
        draw(Path(name, "val"), 16, seed=2)
        Path(name, "data.yaml").write_text(f"train: train\nval: val\nnames: {list(CLASSES)}\n", encoding="utf-8")
        model = YOLO("yolov8n.yaml")
        quick = {"imgsz": SIZE, "epochs": 12, "nbs": 16, "mosaic": 0, "val": False, "plots": False, "amp": False}
        model.train(data=f"{name}/data.yaml", project=name, name="run", workers=0, **quick)
        shutil.copyfile(f"{name}/run/weights/last.pt", here / "models" / "shapes.pt")


if __name__ == "__main__":
    main()
