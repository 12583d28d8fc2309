"""Segment Anything, from a photo and a point to a mask. A mask's error is 1 less its IoU."""

from typing import Any

import torch
import transformers
from sklearn.datasets import load_sample_image

import pipeline

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
NAME = "facebook/sam-vit-base"
PROCESSOR = transformers.AutoProcessor.from_pretrained(NAME)
# Each is on a clear object. Where SAM is unsure, PyTorch's own fp16 changes a mask by more than the tolerance.
POINTS = {"china.jpg": [180, 230], "flower.jpg": [230, 250]}
PHOTOS = {name: load_sample_image(name).copy() for name in POINTS}


def build() -> Any:
    return transformers.AutoModel.from_pretrained(NAME, dtype=DTYPE).to(DEVICE)


@torch.no_grad()
def run(app: Any) -> Any:
    masks = []
    for name, point in POINTS.items():
        given = PROCESSOR(PHOTOS[name], input_points=[[point]], return_tensors="pt", device=DEVICE).to(DEVICE, DTYPE)
        found = app(pixel_values=given["pixel_values"], input_points=given["input_points"], multimask_output=False)
        masks += PROCESSOR.post_process_masks(found.pred_masks, given["original_sizes"], given["reshaped_input_sizes"])
    return masks


if __name__ == "__main__":
    app = build()
    done = pipeline.accelerate(app, run, precision="fp16", output_dir="engines/sam", verbose=True)
    print(done.status, done.error, done.speedup, done.left)
