"""Answers that are spans of a text: its entities, or the answer to a question. A long text is read in windows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.config.task_kinds import OUTPUTS
from pipeline.detection.boxes import softmax
from pipeline.runtime import Engine
from pipeline.runtime.manifest import Array, Manifest
from pipeline.tasks import routes, text
from pipeline.tasks.answers import Answer, NoAnswer

_OVERLAP = 128  # tokens that two windows share, and at most half of one
_LONGEST_ANSWER = 30  # tokens
_OUTSIDE = "O"  # the label of what is no entity


class Window(NamedTuple):
    encoding: Any  # of the tokenizers library
    logits: Array  # for each token: of every label, or of being an answer's start and its end


class Spans(routes.Texts):
    def __init__(self, manifest: Manifest, folder: Path) -> None:
        super().__init__(manifest, folder)
        self._manifest, self._outputs = manifest, OUTPUTS[self._task]
        self._tokenizer, self._bare = self._format.uncut(), self._format.uncut()
        if self._bare:  # or the offsets would be trimmed twice, for the text and for its window
            self._bare.post_processor = None

    def check(self) -> None:
        if not (self._tokenizer and self.is_by_token and {t.name for t in self._manifest.outputs} >= {*self._outputs}):
            raise NoAnswer(
                f"`predict` needs a tokenizer that gives each token's place, and {' and '.join(self._outputs)} for "
                f"each token. Engine '{self._manifest.name}' lacks one of these. Call the task itself."
            )

    def _windows(self, last: Any, question: Any = None) -> list[Any]:
        """Return the encodings that cover a text, each after the question if there is one."""
        room = self._range.max - self._tokenizer.num_special_tokens_to_add(question is not None)
        if question is not None and len(question) + len(last) > room:
            question.truncate(max(room // 2, room - len(last)))
        room = max(1, room - len(question or ()))
        last.truncate(room, min(_OVERLAP, room // 2))
        before = () if question is None else (question,)
        return [self._tokenizer.post_process(*before, piece) for piece in (last, *last.overflowing)]

    def answers(self, engine: Engine, samples: Sequence[Any]) -> list[Answer]:
        columns = [samples] if isinstance((samples := self._checked(samples))[0], str) else zip(*samples, strict=True)
        encoded = [self._bare.encode_batch(list(own), add_special_tokens=False) for own in columns]
        by_sample = list(map(self._windows, *reversed(encoded)))
        encodings = [each for own in by_sample for each in own]
        logits: dict[int, Array] = {}
        for places, result in self._results(engine, text.Tokens.of_encodings(encodings, has_types=True)):
            rows = np.concatenate([np.atleast_3d(result[name]) for name in self._outputs], axis=2, dtype=np.float32)
            logits |= {n: row[self._real(len(encodings[n]))] for n, row in zip(places.tolist(), rows, strict=False)}
        windows = (Window(each, logits[n]) for n, each in enumerate(encodings))
        return [
            self._entities(sample, some) if isinstance(sample, str) else best_span(sample[1], some)
            for sample, own in zip(samples, by_sample, strict=True)
            for some in [list(itertools.islice(windows, len(own)))]
        ]

    def _entities(self, sample: str, windows: Sequence[Window]) -> list[Answer]:
        """Group tokens as Transformers' `simple` strategy does."""
        labels, tokens = self._manifest.task["labels"], _without_overlaps(windows)
        groups: list[tuple[str, list[_Token]]] = []
        for token in tokens:
            label = labels[token.label]
            kind = label[2:] if label.startswith(("B-", "I-")) else label
            if not groups or groups[-1][0] != kind or label.startswith("B-"):
                groups.append((kind, []))
            groups[-1][1].append(token)
        return [
            {
                "entity_group": name,
                "score": sum(token.score for token in own) / len(own),
                "word": self._word(sample, own),
                "start": own[0].span[0],
                "end": own[-1].span[1],
            }
            for _, own in groups
            if (name := labels[own[0].label].split("-", 1)[-1]) != _OUTSIDE
        ]

    def _word(self, sample: str, tokens: Sequence[_Token]) -> str:
        unknown, decoder = self._manifest.task.get("unknown_token"), self._tokenizer.decoder
        words = [sample[slice(*t.span)] if t.id == unknown else self._tokenizer.id_to_token(t.id) for t in tokens]
        return str(decoder.decode(words) if decoder else " ".join(words))


class _Token(NamedTuple):
    id: int
    span: tuple[int, int]
    label: int
    score: float


def _without_overlaps(windows: Sequence[Window]) -> list[_Token]:
    """Of the tokens that two windows share, each takes the half that is further from its own end."""
    found: list[_Token] = []
    overlap = 0
    for encoding, logits in windows:
        scores = softmax(logits)
        every = map(_Token, encoding.ids, encoding.offsets, scores.argmax(axis=1).tolist(), scores.max(axis=1).tolist())
        own = [token for token, is_added in zip(every, encoding.special_tokens_mask, strict=True) if not is_added]
        found[len(found) - overlap // 2 :] = own[overlap - overlap // 2 :]
        overlap = min(_OVERLAP, len(own) // 2)
    return found


def best_span(context: str, windows: Sequence[Window]) -> Answer:
    """Return the span with the greatest sum of logits. Its score is its probability within its window."""
    best, answer = -np.inf, {"answer": "", "score": 0.0, "start": 0, "end": 0}
    for encoding, logits in windows:
        if not (places := [place for place, own in enumerate(encoding.sequence_ids) if own == 1]):
            continue
        starts, ends = logits[places].T
        later = np.lib.stride_tricks.sliding_window_view(
            np.pad(ends, (0, _LONGEST_ANSWER - 1), constant_values=-np.inf), _LONGEST_ANSWER
        )
        first, more = np.unravel_index((sums := starts[:, None] + later).argmax(), later.shape)
        if sums[first, more] > best:
            best, offsets = sums[first, more], encoding.offsets
            chances = softmax(logits[[*places, 0]].T)  # the first token stands for no answer
            start, end = offsets[places[first]][0], offsets[places[first + more]][1]
            score = float(chances[0, first] * chances[1, first + more])
            answer = {"answer": context[start:end], "score": score, "start": start, "end": end}
    return answer
