"""A pipeline of Transformers that finds names, one sentence a call."""

from typing import Any

import torch
import transformers

import pipeline

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
SENTENCES = [
    "Paris is calm.",
    "Marie Curie was born in Warsaw.",
    "The European Space Agency launches its rockets from Kourou.",
    "Charles Darwin sailed from Plymouth, and reached the coast of Brazil two months later.",
    "After the war, the United Nations met in London, before it moved to New York and opened an office in Geneva.",
]


def build() -> Any:
    options: dict[str, Any] = {"aggregation_strategy": "simple", "device": DEVICE, "dtype": DTYPE}
    return transformers.pipeline("token-classification", "dslim/bert-base-NER", **options)


def run(app: Any) -> Any:
    return [app(sentence) for sentence in SENTENCES]


if __name__ == "__main__":
    app = build()
    done = pipeline.accelerate(app, run, precision="fp16", output_dir="engines/ner", verbose=True)
    print(done.status, done.error, done.speedup, done.left)
