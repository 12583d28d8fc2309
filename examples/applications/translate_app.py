"""flan-t5-small's `generate`. The model is in fp32, as it overflows in plain fp16."""

from typing import Any

import torch
import transformers

import pipeline

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAME = "google/flan-t5-small"
TOKENIZER = transformers.AutoTokenizer.from_pretrained(NAME)
SENTENCES = ["The house is wonderful.", "We will meet at the station tomorrow.", "I would like a cup of tea with milk."]


def build() -> Any:
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME).to(DEVICE)


def run(app: Any) -> Any:
    prompts = (TOKENIZER(f"translate English to German: {text}", return_tensors="pt").to(DEVICE) for text in SENTENCES)
    return [TOKENIZER.decode(app.generate(**own, max_new_tokens=32)[0], skip_special_tokens=True) for own in prompts]


if __name__ == "__main__":
    app = build()
    done = pipeline.accelerate(app, run, precision="fp16", output_dir="engines/translate", verbose=True)
    print(done.status, done.error, done.speedup, done.left)
