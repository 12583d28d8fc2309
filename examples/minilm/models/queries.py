"""Search queries and passages of different lengths."""

from collections.abc import Iterator
from typing import Any

from transformers import AutoTokenizer

NAME = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
TEXTS = (
    ["boiling point of water", "why is the sky blue?", "train times to the airport on Sunday morning"],
    [
        "At sea level, water boils at 100 degrees Celsius; on a high mountain it boils sooner.",
        "Air scatters blue light more strongly than red, so blue reaches the eye from every direction.",
        "The first train leaves at six.",
    ],
)


def samples() -> Iterator[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
    for texts in TEXTS:
        yield tokenizer(texts, padding=True, return_token_type_ids=True, return_tensors="np")
