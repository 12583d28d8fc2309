"""Greedy decoding with an engine of `task: generation` or `speech-to-text`, from tokens to tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime.manifest import Array, Arrays

Step = Callable[[Mapping[str, Any]], Arrays]  # a fresh `Session`


def _logits(step: Step, token: int, position: int, others: Mapping[str, Any]) -> Array:
    feed = {"input_ids": np.array([[token]], np.int64), "position": np.array([position], np.int64), **others}
    return np.ravel(step(feed)["logits"])


def generate(
    step: Step, task: Mapping[str, Any], prompt: Sequence[int], most: int | None = None, **others: Any
) -> list[int]:
    """Return the tokens after a prompt: up to the end of the text, `most`, or the end of the cache.

    `task` is the manifest's. `others` are inputs that every step gets.
    """
    if not 0 < len(prompt) <= task["max_length"]:
        raise InputError(
            f"The prompt has {len(prompt)} tokens, and the engine takes 1 to {task['max_length']}. "
            "Change it, or raise the model's `max_length`."
        )
    if most is not None and most < 0:
        raise InputError(f"max_new_tokens is {most}. Give a count, or None to fill the cache.")
    for position, token in enumerate(prompt[:-1]):
        _logits(step, token, position, others)
    made: list[int] = []
    last = None if most is None else len(prompt) + most - 1
    for position in range(len(prompt) - 1, task["max_length"])[:most]:
        logits = _logits(step, made[-1] if made else prompt[-1], position, others)
        if (token := _choice(logits, task, [*prompt, *made], len(made), position + 1 == last)) in task["end"]:
            break
        made.append(token)
    return made


def _choice(logits: Array, task: Mapping[str, Any], tokens: list[int], count: int, is_last: bool) -> int:
    """Apply the model's generation config, in the order of Transformers. The last `count` of the tokens are new."""
    first, end = task.get("forced_bos_token_id"), task.get("forced_eos_token_id")
    if is_last and end is not None:
        return int(np.min(end))
    if len(tokens) == 1 and first is not None:
        return int(first)

    def goes_on(words: Sequence[int]) -> bool:
        return len(words) <= len(tokens) and tokens[len(tokens) - len(words) + 1 :] == list(words[:-1])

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


def speech_prompt(step: Step, task: Mapping[str, Any], language: str | None, **others: Any) -> list[int]:
    """Return the tokens that start a transcript. With no `language`, such as `en`, the model picks it."""
    start, languages = task["start"], task["languages"]
    if language and language not in (languages or ["en"]):
        raise InputError(f"The model has no language '{language}'. Choose from: {', '.join(languages or ['en'])}.")
    if not languages:
        return list(start)
    if language and "start_with_language" in task:
        start = task["start_with_language"]
    if not (language := language or task.get("language")):
        logits = _logits(step, start[0], 0, others)
        language = max(languages, key=lambda code: logits[languages[code]])
    return [start[0], languages[language], *start[1:]]
