"""Sentences from English literature in the public domain, four to a batch and padded to the longest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVISION = "714eb0fa89d2f80546fda750413ed43d93601a13"


def samples() -> Iterator[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
    lines = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
    for start in range(0, len(lines), 4):
        yield tokenizer(lines[start : start + 4], padding=True, return_token_type_ids=False, return_tensors="np")
