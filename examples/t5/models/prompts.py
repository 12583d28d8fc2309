"""The encoder of FLAN-T5-small, whose values outgrow fp16, and prompts made of literature in the public domain."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, T5EncoderModel

NAME = "google/flan-t5-small"
REVISION = "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab"


def build() -> Any:
    return T5EncoderModel.from_pretrained(NAME, revision=REVISION)


def samples() -> Iterator[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
    lines = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
    for task, part in (("Translate to German", lines[::2]), ("Summarize", lines[1::2])):
        yield tokenizer([f"{task}: {line}" for line in part], padding=True, return_tensors="np")
