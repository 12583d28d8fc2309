"""Turn texts into tokens as a model's own library does, with its prompt or chat template."""

from __future__ import annotations

import array
import copy
import itertools
import math
import threading
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.texts import Text, is_text
from pipeline.data.token_rows import IDS, MASK, TYPES
from pipeline.errors import InputError, PipelineError, require
from pipeline.runtime.manifest import Array, Arrays, Range
from pipeline.tasks.processors import Pretrained

PLACEHOLDERS = "\x01", "\x02"  # for a text and the second of a pair, in the messages of a chat
_PROBES = ("Ünïcode, 42 CATS!", " a  b\n", "")
_SPACED = "a . b ? c ! d , e ' f n't g 'm h 's i 've j 're"  # Transformers may remove such spaces when it decodes


class Tokens(NamedTuple):
    """By input name the values of all samples, end to end, or one that they all have."""

    values: Mapping[str, Array | int]
    lengths: Array
    starts: Array

    @classmethod
    def of(cls, samples: Sequence[Sized], values: Mapping[str, Array | int]) -> Tokens:
        lengths = np.fromiter(map(len, samples), np.int64, len(samples))
        return cls(values, lengths, lengths.cumsum() - lengths)

    @classmethod
    def of_encodings(cls, found: Sequence[Any], has_types: bool) -> Tokens:
        types = _end_to_end(each.type_ids for each in found) if has_types else 0
        return cls.of(found, {IDS: _end_to_end(each.ids for each in found), TYPES: types, MASK: 1})


def _end_to_end(rows: Iterable[list[int]]) -> Array:
    """One list at a time, as many lists at once would set off Python's garbage collector."""
    values = array.array("q")
    for row in rows:
        values.fromlist(row)
    values.append(0)  # so that there is one, even if no text has a token
    return np.frombuffer(values, np.int64)


def checked(sample: Any, takes_pairs: bool = False) -> Any:
    if isinstance(sample, str):
        return sample
    if takes_pairs and is_text(sample):
        return tuple(sample)
    raise InputError(f"This engine takes text, and not {sample!r:.80}.")


def facts_of(tokenizer: Any) -> dict[str, Any]:
    """Return what padding needs, and whether the tokenizers library does all of the work without Transformers."""
    facts = {
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
        "unknown_token": tokenizer.unk_token_id,
        "padding": {IDS: tokenizer.pad_token_id, TYPES: tokenizer.pad_token_type_id},
    }
    if not hasattr(tokenizer, "backend_tokenizer") or not set(tokenizer.model_input_names) <= {IDS, TYPES, MASK}:
        return facts
    own = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
    own.no_padding(), own.no_truncation()
    probes = [*_PROBES, " ".join(tokenizer.all_special_tokens[:3])]
    return facts | {"plain_tokenizer": [own.encode(text).ids for text in probes] == tokenizer(probes)[IDS]}


def writes_plainly(tokenizer: Any, last: float = math.inf) -> bool:
    """Whether the tokenizers library alone also turns each token back into the text that Transformers gives.

    It is not given the tokens above `last`, such as Whisper's timestamps, of which Transformers must write nothing.
    """
    if not facts_of(tokenizer).get("plain_tokenizer"):
        return False
    probes = list(range(len(tokenizer))), tokenizer(_SPACED)[IDS]
    return all(
        tokenizer.backend_tokenizer.decode([token for token in ids if token <= last])
        == tokenizer.decode(ids, skip_special_tokens=True)
        for ids in probes
    )


def plain_tokenizer(found: Pretrained, facts: Mapping[str, Any]) -> Any:
    """Return a saved tokenizer without Transformers, which is slow to import, or None if it needs that."""
    if not (facts.get("plain_tokenizer") and (file := found.file("tokenizer.json"))):
        return None
    with found.loading("the tokenizer of "):
        plain = require("tokenizers", extra="hub").Tokenizer.from_file(str(file))
    plain.no_padding()
    plain.no_truncation()
    return plain


class TextFormat:
    """`facts` is the manifest's `task`. Texts are cut at `max_length`. Threads may share it."""

    def __init__(self, found: Pretrained, facts: Mapping[str, Any], max_length: int, is_saved: bool = False) -> None:
        """A tokenizer that `is_saved` beside an engine may be read without Transformers."""
        self._facts = facts = facts if "padding" in facts else {**facts_of(found.tokenizer), **facts}
        self._found, self._max_length, self._lock = found, max_length, threading.Lock()
        self.has_padding, self.pads_left = facts["padding"][IDS] is not None, facts["padding_side"] == "left"
        self._plain = plain_tokenizer(found, facts) if is_saved and "chat" not in facts else None
        if self._plain:
            self._plain.enable_truncation(max_length, direction=facts["truncation_side"])
        self._ending: list[int] = []  # of a chat, which is kept where its text is cut
        if facts.get("chat", {}).get("keeps_ending"):
            one, other = (ids[::-1] for ids in self._by_transformers(self._prompted(["a", "0 1"]), None)[IDS])
            same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
            self._ending = [token for token, _ in same][::-1]

    def _prompted(self, samples: Sequence[Text]) -> Sequence[Any]:
        if prompt := self._facts.get("prompt"):
            samples = [prompt + own if isinstance(own, str) else (prompt + own[0], own[1]) for own in samples]
        if chat := self._facts.get("chat"):
            talks = [_with_texts(chat["messages"], (own, own) if isinstance(own, str) else own) for own in samples]
            samples = self._found.tokenizer.apply_chat_template(talks, tokenize=False, **chat["options"])
        return [str(own).lower() for own in samples] if self._facts.get("lower_case") else samples

    def _by_transformers(self, samples: Sequence[Text], max_length: int | None) -> Any:
        how = {"truncation": bool(max_length), "max_length": max_length}
        with self._lock:
            return self._found.tokenizer(list(samples), **how, add_special_tokens="chat" not in self._facts)

    def tokens(self, samples: Sequence[Text]) -> Tokens:
        samples = self._prompted(samples)
        if not self._plain:
            rows = self._by_transformers(samples, self._max_length)
            for ids in rows[IDS] if self._ending else ():
                ids[-len(self._ending) :] = self._ending[-len(ids) :]
            return Tokens.of(rows[IDS], {name: _end_to_end(own) for name, own in rows.items()})
        with self._lock:  # it takes all cores, and the first window should be on the GPU before the next is done
            found = self._plain.encode_batch_fast(samples)
        return Tokens.of_encodings(found, has_types=any(found[0].type_ids) or tuple in set(map(type, samples)))

    def uncut(self) -> Any:
        """Return a tokenizer of the tokenizers library that cuts nothing, or None if there is none."""
        if own := copy.copy(self._plain):
            own.no_truncation()
        return own

    def padded(self, tokens: Tokens, length: int, rows: Array, names: Sequence[str] | None = None) -> Arrays:
        """Return a batch of some of the samples."""
        lengths, places = tokens.lengths[rows, None], np.arange(length)
        places = places + lengths - length if self.pads_left else places
        is_real, places = places >= 0 if self.pads_left else places < lengths, tokens.starts[rows, None] + places
        feed = {}
        for name in names or tokens.values:
            own = values if isinstance(values := tokens.values[name], int) else values.take(places, mode="clip")
            feed[name] = np.where(is_real, own, self._facts["padding"].get(name) or 0)
        return feed

    def feed(self, samples: Sequence[Text], sizes: Range | None = None, names: Sequence[str] | None = None) -> Arrays:
        """Return one batch, of a length that is among `sizes`."""
        tokens = self.tokens(samples)
        length = sizes.nearest(int(tokens.lengths.max())) if sizes else int(tokens.lengths.max())
        if tokens.lengths.min() < length and not self.has_padding:
            raise PipelineError("The model's tokenizer has no padding token. Prepare the samples in a `data` function.")
        return self.padded(tokens, length, np.arange(len(samples)), names)


def _with_texts(messages: Any, texts: Sequence[str]) -> Any:
    if isinstance(messages, list):
        return [_with_texts(item, texts) for item in messages]
    if isinstance(messages, dict):
        return {key: _with_texts(item, texts) for key, item in messages.items()}
    return texts[PLACEHOLDERS.index(messages)] if messages in PLACEHOLDERS else messages
