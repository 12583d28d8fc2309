"""A `SentenceTransformer`, one query a call."""

from typing import Any

import torch
from sentence_transformers import SentenceTransformer

import pipeline

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
QUERIES = [
    "Jaguar speed",
    "Why is the sky blue?",
    "How long does it take to boil an egg at high altitude?",
    "Which train goes from the airport to the old town, and where do I buy a ticket for it?",
    "My laptop no longer charges since the last update, although the light on the cable is on. What can I try?",
]


def build() -> Any:
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=DEVICE).to(DTYPE)


def run(app: Any) -> Any:
    return [app.encode(query) for query in QUERIES]


if __name__ == "__main__":
    app = build()
    done = pipeline.accelerate(app, run, precision="fp16", output_dir="engines/sentences", verbose=True)
    print(done.status, done.error, done.speedup, done.left)
