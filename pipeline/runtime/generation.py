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
    never, not_first = np.array(task.get("suppressed", ()), int), task.get("suppressed_first", [])
    for position in range(len(prompt) - 1, task["max_length"])[:most]:
        logits = _logits(step, made[-1] if made else prompt[-1], position, others)
        logits[never] = logits[[] if made else not_first] = -np.inf
        if (token := int(logits.argmax())) in task["end"]:
            break
        made.append(token)
    return made


def speech_prompt(step: Step, task: Mapping[str, Any], language: str | None, **others: Any) -> list[int]:
    """Return the tokens that start a transcript. With no `language`, such as `en`, the model picks it."""
    start, languages = task["start"], task["languages"]
    if language and language not in (languages or ["en"]):
        raise InputError(f"The model has no language '{language}'. Choose from: {', '.join(languages or ['en'])}.")
    if not languages:
        return list(start)
    if not language:
        logits = _logits(step, start[0], 0, others)
        language = max(languages, key=lambda code: logits[languages[code]])
    return [start[0], languages[language], *start[1:]]
