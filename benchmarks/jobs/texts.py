"""Embedding and reranking, on STS-B."""

from __future__ import annotations

import csv
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.jobs import contest
from benchmarks.jobs.contest import Job, agreement

MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_PASSAGES, _QUERIES, _RERANKED = 4000, 100, 10
_BATCHES = (128, 256, 512)
_COMPILED = "torch.compile, in a sorted loop"


class Corpus:
    """A passage is a run of 1 to 15 sentences."""

    def __init__(self, folder: Path) -> None:
        with (folder / "stsb-en-train.csv").open(encoding="utf-8") as file:
            rows = list(csv.reader(file))
        draw, self.scores = random.Random(0), [float(row[2]) for row in rows]
        self.sentences = [text for row in rows for text in row[:2]]
        starts = [draw.randrange(len(self.sentences) - 15) for _ in range(_PASSAGES)]
        self.passages = [" ".join(self.sentences[start : start + draw.randint(1, 15)]) for start in starts]
        self.queries = draw.sample(self.sentences, _QUERIES)
        self.searches = [
            [(query, text) for text in draw.sample(self.passages, 100)] for query in self.queries[:_RERANKED]
        ]

    def samples(self, model: str) -> list[Any]:
        return self.searches[-1][:32] if model == RERANKER else [*self.sentences[:16], *self.passages[:16]]


def _tokenizer(model: str, length: int) -> Any:
    own = tokenizers.Tokenizer.from_str(transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer.to_str())
    own.no_padding()
    own.enable_truncation(length)
    return own


def _compiled(module: Any, tokenizer: Any, pools: bool, **options: Any) -> Callable[[Sequence[Any], int], Any]:
    """What an expert would write: the bare tokenizer, a sort by length, and one download at the end."""

    def forward(tokens: torch.Tensor) -> torch.Tensor:
        ids, types, mask = tokens
        if not pools:
            return module(ids, token_type_ids=types, attention_mask=mask).logits[:, 0]  # type: ignore[no-any-return]
        return torch.nn.functional.normalize((module(ids, attention_mask=mask)[0] * mask[..., None]).sum(1).float())

    step = torch.compile(forward, **options)

    @torch.inference_mode()
    def run(samples: Sequence[Any], size: int) -> Any:
        found = tokenizer.encode_batch_fast(samples)
        order, results = np.argsort([-len(each) for each in found]), []
        for first in range(0, len(order), size):
            some = [found[place] for place in order[first : first + size]]
            tokens = np.zeros((3, len(some), len(some[0]) + -len(some[0]) % (32 if size == 1 else 8)), np.int64)
            tokens[0] = module.config.pad_token_id
            for row, each in enumerate(some):
                tokens[0, row, : len(each)], tokens[2, row, : len(each)] = each.ids, 1
                if not pools:
                    tokens[1, row, : len(each)] = each.type_ids
            results.append(step(torch.from_numpy(tokens).to(contest.GPU, non_blocking=True)))
        return torch.cat(results).float().cpu().numpy()[np.argsort(order)]

    return run


def _same_vectors(exact: Any, ours: Any, theirs: Any, scores: Sequence[float] | None = None) -> dict[str, float]:
    """Each side is held against the fp32 model, as a peer in fp16 can be far from that on a few texts."""
    sides = [np.asarray(side, np.float64).reshape(len(side), -1) for side in (exact, ours, theirs)]
    exact, *sides = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in sides)
    least = [(side * exact).sum(axis=1).min() for side in sides]
    found = {"least_cosine": least[0], "peer_least_cosine": least[1]}
    for name, side in zip(("spearman", "peer_spearman"), sides, strict=True) if scores else ():
        found[name] = 100 * spearmanr((side[::2] * side[1::2]).sum(axis=1), scores)[0]
    is_close = abs(found.get("spearman", 0) - found.get("peer_spearman", 0)) <= 0.1
    return agreement(found, least[0] > 0.999 and is_close)


def embedding(model: str, corpus: Corpus) -> list[Job]:
    exact, library = (SentenceTransformer(model, device=contest.GPU) for _ in range(2))
    library.half()
    tokenizer = _tokenizer(model, library.max_seq_length)
    compiled = _compiled(library[0].auto_model, tokenizer, pools=True, dynamic=True)

    def job(name: str, texts: list[str], scores: Sequence[float] | None = None) -> Job:
        peers = {
            "sentence-transformers": {n: functools.partial(library.encode, texts, batch_size=n) for n in _BATCHES},
            _COMPILED: {n: functools.partial(compiled, texts, n) for n in _BATCHES},
        }
        check = functools.partial(_same_vectors, exact.encode(texts), scores=scores)
        alone = {"tokenizer": lambda: tokenizer.encode_batch_fast(texts)}
        return Job(name, len(texts), lambda task: task.predict(texts), peers, check, lambda _: alone)

    if model == MPNET:
        return [job("embed-base", corpus.passages), job("embed-base-sentences", corpus.sentences, corpus.scores)]
    graphed = _compiled(library[0].auto_model, tokenizer, pools=True, dynamic=False, mode="reduce-overhead")
    query = Job(
        "embed-query",
        len(queries := corpus.queries),
        lambda task: [task.predict([text])[0] for text in queries],
        {
            "sentence-transformers": {1: lambda: [library.encode(text) for text in queries]},
            "torch.compile, with CUDA graphs": {1: lambda: [graphed([text], 1) for text in queries]},
        },
        functools.partial(_same_vectors, exact.encode(queries)),
        lambda _: {"tokenizer": lambda: [tokenizer.encode_batch_fast([text]) for text in queries]},
    )
    return [job("embed-sentences", corpus.sentences, corpus.scores), job("embed-passages", corpus.passages), query]


def reranking(model: str, corpus: Corpus) -> list[Job]:
    library, searches = CrossEncoder(model, device=contest.GPU).half(), corpus.searches
    tokenizer = _tokenizer(model, library.max_seq_length)
    compiled = _compiled(library.model, tokenizer, pools=False, dynamic=True)

    def each(call: Callable[[Any, int], Any], size: int) -> contest.Call:
        return lambda: [call(pairs, size) for pairs in searches]

    def check(ours: Any, theirs: Any) -> dict[str, float]:
        apart = np.abs(np.array(ours) - theirs).max()
        return agreement(
            {"largest_score_difference": apart, "score_range": np.ptp(theirs)}, apart < 0.005 * np.ptp(theirs)
        )

    peers = {
        "CrossEncoder.predict": {n: each(lambda pairs, n: library.predict(pairs, batch_size=n), n) for n in (50, 100)},
        _COMPILED: {n: each(compiled, n) for n in (50, 100)},
    }
    alone = {"tokenizer": lambda: list(map(tokenizer.encode_batch_fast, searches))}
    count = len(list(itertools.chain(*searches)))
    return [Job("rerank", count, lambda task: list(map(task.predict, searches)), peers, check, lambda _: alone)]
