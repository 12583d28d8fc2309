"""Make a batch of texts at any shape, such as a tokenizer could have given. A repeated row of tokens is none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.runtime.manifest import Arrays

IDS, TYPES, MASK = "input_ids", "token_type_ids", "attention_mask"


def are_texts(feed: Arrays, task: Mapping[str, Any]) -> bool:
    is_tokenized = "padding" in task and MASK in feed and feed[MASK].ndim == 2
    return is_tokenized and all(own.shape == feed[MASK].shape and own.dtype.kind == "i" for own in feed.values())


def batch(feeds: Sequence[Arrays], task: Mapping[str, Any], rows: int, length: int) -> Arrays:
    """A text is cut before its last token, or goes on with the texts after it. Every other one is padded instead."""
    names = list(feeds[0])
    tables = [np.stack([feed[name] for name in names], axis=-1) for feed in feeds]
    texts = [
        row[mask != 0]
        for table, feed in zip(tables, feeds, strict=True)
        for row, mask in zip(table, feed[MASK], strict=True)
    ]
    kind = names.index(TYPES if TYPES in names else MASK)
    inner = [own[1:-1][own[1:-1, kind] == own[-1:, kind]] for own in texts]  # of a pair, its second text
    found = np.tile([task["padding"].get(name) or 0 for name in names], (rows, length, 1))
    for number, row in enumerate(found):
        own = texts[first := number % len(texts)]
        if len(own) < length and not (number % 2 and task["padding"][IDS] is not None):
            others = np.concatenate([*inner[first + 1 :], *inner[: first + 1]])
            more = np.resize(others if len(others) else own, (length - len(own), len(names)))
            own = np.concatenate([own[:-1], more, own[-1:]])
        own = np.concatenate([own[:-1][: length - 1], own[-1:]])
        row[slice(length - len(own), None) if task["padding_side"] == "left" else slice(len(own))] = own
    return {name: found[..., n].astype(feeds[0][name].dtype) for n, name in enumerate(names)}
