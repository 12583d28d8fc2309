"""Turn texts into tokens as a model's own library does, with its prompt or chat template."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import InputError, PipelineError
from pipeline.runtime.manifest import Arrays

PLACEHOLDER = "\x01"  # for the text, in the messages of a chat


def lines(files: Sequence[Path]) -> Iterator[str]:
    """Yield each line that is not blank."""
    for file in files:
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise PipelineError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from None
        if "\0" in text:
            raise PipelineError(f"{file} is not UTF-8 text, but likely UTF-16. Save it as UTF-8.")
        if not text.strip() and len(files) == 1:
            raise PipelineError(f"{file} has no text. Write one sample on each line.")
        yield from filter(None, map(str.strip, text.split("\n")))


def checked(sample: object) -> str:
    if not isinstance(sample, str):
        raise InputError(f"This engine takes text, and not {sample!r:.80}.")
    return sample


class TextFormat:
    """`facts` is the manifest's `task`."""

    def __init__(self, tokenizer: Any, facts: Mapping[str, Any]) -> None:
        self._tokenizer, self._facts = tokenizer, facts
        self._ending: list[int] = []  # of a chat, which is kept where its text is cut
        if facts.get("chat", {}).get("keeps_ending"):
            one, other = (ids[::-1] for ids in self._encoded(["a", "0 1"], None)["input_ids"])
            same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
            self._ending = [token for token, _ in same][::-1]

    def _encoded(self, texts: Sequence[str], max_length: int | None) -> Any:
        chat, texts = self._facts.get("chat"), [self._facts.get("prompt", "") + text for text in texts]
        if chat:
            talks = [_with_text(chat["messages"], text) for text in texts]
            texts = self._tokenizer.apply_chat_template(talks, tokenize=False, **chat["options"])
        texts = [text.lower() for text in texts] if self._facts.get("lower_case") else texts
        return self._tokenizer(texts, truncation=bool(max_length), max_length=max_length, add_special_tokens=not chat)

    def feed(self, texts: Sequence[str], max_length: int, padded: Callable[[int], int] = int) -> Arrays:
        """Texts are cut at `max_length`. `padded` gives the batch's length from that of its longest text."""
        found = self._encoded(texts, max_length)
        for ids in found["input_ids"] if self._ending else ():
            ids[-len(self._ending) :] = self._ending[-len(ids) :]
        length = padded(max(map(len, found["input_ids"])))
        if all(len(own) == length for own in found["input_ids"]):
            return {name: np.array(rows, np.int64) for name, rows in found.items()}
        if self._tokenizer.pad_token is None:
            raise PipelineError("The model's tokenizer has no padding token. Prepare the samples in a `data` function.")
        how = {"padding": "max_length", "max_length": length, "padding_side": self._facts.get("padding_side")}
        return dict(self._tokenizer.pad(found, **how, return_tensors="np"))


def _with_text(messages: Any, text: str) -> Any:
    if isinstance(messages, list):
        return [_with_text(item, text) for item in messages]
    if isinstance(messages, dict):
        return {key: _with_text(item, text) for key, item in messages.items()}
    return text if messages == PLACEHOLDER else messages
