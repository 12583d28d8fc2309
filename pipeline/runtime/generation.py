"""Greedy decoding with an engine of `task: generation` or `speech-to-text`, from tokens to tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime.device_arrays import DeviceArray
from pipeline.runtime.engine import Engine
from pipeline.runtime.manifest import Array, Manifest
from pipeline.runtime.rows import best_batch

_CALL_ROWS = 16  # a step costs by itself about as much as this many sequences add
_LEAST_ROOM = 16  # a shorter cache is worth starting on only if so many new tokens fit
_BY_SEQUENCE = (
    *("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "repetition_penalty"),
    *("bad_words_ids", "no_repeat_ngram_size", "min_new_tokens", "min_length"),
)


def batch_sizes(manifest: Manifest) -> list[int]:
    return manifest.batch_sizes(manifest.inputs[0].shape[0])


def rows_for(manifest: Manifest, waiting: int) -> int:
    return best_batch(waiting, batch_sizes(manifest), _CALL_ROWS)


def prompt_steps(prompts: Sequence[Sequence[int]], blocks: Sequence[int]) -> list[dict[str, Array]]:
    """Return the feeds that take prompts in by blocks. They are padded on the left, where positions are negative."""
    longest = max(map(len, prompts))
    block = next((size for size in blocks if size >= longest), blocks[-1])
    tokens = np.zeros((len(prompts), longest + -longest % block), np.int64)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[len(row) - len(prompt) :] = prompt
    start = np.array([len(prompt) for prompt in prompts], np.int64) - tokens.shape[1]
    return [{"input_ids": tokens[:, n : n + block], "position": start + n} for n in range(0, tokens.shape[1], block)]


class Decoding:
    """Up to `rows` sequences that are decoded together. `others` are inputs that every step gets."""

    def __init__(self, engine: Engine, rows: int, **others: Any) -> None:
        self._manifest, self._task, self._session = engine.manifest, engine.manifest.task, engine.session()
        self._engine, self._rows, self._others = engine, rows, others
        self._past = next(tensor for tensor in engine.manifest.inputs if tensor.name in engine.manifest.state)
        self._caches = engine.manifest.range(self._past.shape[-2]).buckets
        self._blocks = engine.manifest.range(engine.manifest.inputs[0].shape[1]).buckets

    def _start(self, prompts: Sequence[Sequence[int]], cache: int) -> Array:
        """Fill an empty cache of this length, and return the logits after each prompt."""
        sizes: dict[Any, int] = {self._manifest.inputs[0].shape[0]: self._rows, self._past.shape[-2]: cache}
        empty = {self._past.name: self._past.zeros(self._past.at(sizes))}
        for feed in prompt_steps([*prompts, *[[0]] * (self._rows - len(prompts))], self._blocks):
            logits, empty = self._session({**feed, **empty, **self._others})["logits"], {}
        return logits

    def _cache_for(self, tokens: int) -> int:
        return next((size for size in self._caches if size >= tokens), self._caches[-1])

    def generate(self, prompts: Sequence[Sequence[int]], most: int | None = None) -> list[list[int]]:
        """Return the tokens after each prompt: up to the end of the text, `most`, or the end of the cache."""
        longest = self._caches[-1]
        for prompt in (prompt for prompt in prompts if not 0 < len(prompt) <= longest):
            raise InputError(
                f"The prompt has {len(prompt)} tokens, and the engine takes 1 to {longest}. "
                "Change it, or raise the model's `max_length`."
            )
        tokens = [list(prompt) for prompt in prompts]
        self._extend(tokens, 0, most)
        return [own[len(prompt) :] for own, prompt in zip(tokens, prompts, strict=True)]

    def _extend(self, tokens: list[list[int]], count: int, most: int | None) -> None:
        """Append to sequences that have `count` new tokens already. The last few of a batch go on alone."""
        task, longest, cache = self._task, self._caches[-1], 0
        going = list(range(len(tokens))) if count != most else []
        last, position = np.zeros((self._rows, 1), np.int64), np.zeros(self._rows, np.int64)
        while going and (self._rows == 1 or rows_for(self._manifest, len(going)) > 1):
            if (needed := max(len(tokens[row]) for row in going)) > cache:  # each step reads the whole cache
                cache = self._cache_for(needed + min(_LEAST_ROOM, (most or longest) - count - 1))
                logits = self._start([own if row in going else [0] for row, own in enumerate(tokens)], cache)
            else:
                logits = self._session({"input_ids": last, "position": position, **self._others})["logits"]
            chosen = _choices(logits, task, tokens, going, count, count + 1 == most)
            for row in (going := [row for row in going if chosen[row] not in task["end"]]):
                last[row], position[row] = chosen[row], len(tokens[row])
                tokens[row].append(chosen[row])
            count += 1
            going = [row for row in going if count != most and len(tokens[row]) <= longest]
        for row in going:
            own = {name: _row(array, row) for name, array in self._others.items()}
            Decoding(self._engine, 1, **own)._extend([tokens[row]], count, most)

    def speech_prompts(self, count: int, language: str | None) -> list[list[int]]:
        """Return the tokens that start each transcript. With no `language`, such as `en`, the model picks it."""
        task = self._task
        start, languages = task["start"], task["languages"]
        if not languages:
            return [list(start)] * count
        if language and "start_with_language" in task:
            start = task["start_with_language"]
        known = np.array(list(languages.values()))
        if language := language or task.get("language"):
            chosen = [languages[language]] * count
        else:
            chosen = known[self._start([start[:1]] * count, self._caches[0])[:count, known].argmax(axis=1)].tolist()
        return [[start[0], token, *start[1:]] for token in chosen]


def _row(array: Array | DeviceArray, row: int) -> Array | DeviceArray:
    return array.rows(row, 1) if isinstance(array, DeviceArray) else array[row : row + 1]


def _choices(
    logits: Array, task: Mapping[str, Any], tokens: list[list[int]], going: list[int], count: int, is_last: bool
) -> dict[int, int]:
    """Return the next token of each sequence that goes on. Most configs only suppress tokens that seldom win."""
    if any(name in task for name in _BY_SEQUENCE):
        return {row: _choice(logits[row], task, tokens[row], count, is_last) for row in going}
    never = {*task.get("suppressed", ()), *task.get("suppressed_first", ())}
    best = {row: int(logits[row].argmax()) for row in going}
    return {r: _choice(logits[r], task, tokens[r], count, is_last) if t in never else t for r, t in best.items()}


def _choice(logits: Array, task: Mapping[str, Any], tokens: list[int], count: int, is_last: bool) -> int:
    """Apply the model's generation config, in the order of Transformers. The last `count` of the tokens are new."""
    first, end = task.get("forced_bos_token_id"), task.get("forced_eos_token_id")
    if is_last and end is not None:
        return int(np.min(end))
    if len(tokens) == 1 and first is not None:
        return int(first)

    def goes_on(words: Sequence[int]) -> bool:
        return len(words) - 1 <= len(tokens) and tokens[len(tokens) - len(words) + 1 :] == list(words[:-1])

    for words, bias in task.get("sequence_bias", ()):
        logits[words[-1]] += bias * goes_on(words)
    if penalty := task.get("repetition_penalty"):
        logits[tokens] = np.where(logits[tokens] < 0, logits[tokens] * penalty, logits[tokens] / penalty)
    banned = [words for words in task.get("bad_words_ids", ()) if len(words) > 1 or words[0] not in task["end"]]
    if size := task.get("no_repeat_ngram_size"):
        banned += [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
    never = [*(words[-1] for words in banned if goes_on(words)), *task.get("suppressed", ())]
    if count < task.get("min_new_tokens", 0) or len(tokens) < task.get("min_length", 0):
        never += task["end"]
    if count == (first is not None and len(tokens) - count == 1):
        never += task.get("suppressed_first", ())
    logits[[token for token in never if token < len(logits)]] = -np.inf
    return int(logits.argmax())
