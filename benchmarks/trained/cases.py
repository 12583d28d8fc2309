"""The models, their samples, and when two answers count as the same."""

from __future__ import annotations

import argparse
import itertools
from typing import Any

import numpy as np

from benchmarks.jobs import decoders, photos, texts
from pipeline.detection.final_boxes import iou

SST2, VIT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "google/vit-base-patch16-224"
DINOV2, DETR = "facebook/dinov2-small", "facebook/detr-resnet-50"
MODELS = {  # each with its kind of samples
    texts.MINILM: "texts",
    texts.MPNET: "texts",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "texts",
    "intfloat/e5-small-v2": "texts",
    DINOV2: "photos",
    texts.RERANKER: "searches",
    SST2: "reviews",
    photos.RESNET: "photos",
    VIT: "photos",
    "timm/resnet18.a1_in1k": "photos",
    "dslim/bert-base-NER": "news",
    "distilbert/distilbert-base-cased-distilled-squad": "questions",
    DETR: "scenes",
    decoders.GPT: "prompts",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "prompts",
    "openai/whisper-tiny": "speech",
    decoders.WHISPER: "speech",
    "distilbert/distilbert-base-uncased": "sentences",
    "FacebookAI/roberta-base": "sentences",
    "facebook/wav2vec2-base-960h": "speech",
}
_QUESTIONS = ("Who is it about?", "What happened?", "Where did it happen?", "How many were there?")
_NEWS = 6000  # from here on, the sentences of STS-B are from the news


def reviews(options: argparse.Namespace) -> list[tuple[str, int]]:
    lines = (options.sst2 / "dev.tsv").read_text(encoding="utf-8").splitlines()
    return [(text, int(label)) for text, label in (line.split("\t") for line in lines)]


def samples(model: str, options: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    """Return those that the engine is built with, and others on which its answers are compared."""
    if (kind := MODELS[model]) in ("photos", "scenes"):
        files = photos.files(options.photos)
        return (files[::32], files[5::16]) if kind == "photos" else (files[200::100], files[205::50])
    if kind == "speech":
        return sorted(options.speech.iterdir()), decoders.clips(options.speech, options.work / "clips" / model)[:8]
    if kind == "reviews":
        return [text for text, _ in reviews(options)[:64]], [text for text, _ in reviews(options)[64:264]]
    corpus = texts.Corpus(options.stsb)
    if kind in ("texts", "searches"):
        return corpus.samples(model), corpus.passages[100:164] if kind == "texts" else corpus.searches[0][:64]
    if kind == "prompts":
        return (prompts := decoders.prompts(corpus.passages))[:4], prompts[4:20]
    news = corpus.sentences[_NEWS::2]
    if kind == "questions":
        news = list(zip(itertools.cycle(_QUESTIONS), (" ".join(news[n : n + 3]) for n in range(0, 300, 3))))  # type: ignore[arg-type]
    return (news[:8], news[8:24]) if kind == "sentences" else (news[:32], news[32:100])


def are_same(ours: Any, theirs: Any) -> bool:
    """Vectors have a cosine of 0.999, scores lie within 0.05, boxes overlap by 0.9, and all else is equal."""
    if isinstance(theirs, str):
        return bool(ours == theirs)
    if isinstance(theirs, np.floating):
        return bool(abs(ours - theirs) <= 0.05)
    if isinstance(theirs, np.ndarray):
        return bool(ours @ theirs >= 0.999 * np.linalg.norm(ours) * np.linalg.norm(theirs))
    ours, theirs = ([side] if isinstance(side, dict) else side for side in (ours, theirs))
    if any(each.keys() == {"label", "score"} for each in theirs):
        return bool(ours[0]["label"] == theirs[0]["label"])
    if any("box" in each for each in theirs):
        theirs = [each for each in theirs if each["score"] > 0.5]
    return len(ours) == len(theirs) and all(any(_matches(each, other) for each in ours) for other in theirs)


def _matches(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """The pipeline of Transformers cuts its boxes to whole pixels, which moves a small one by much."""
    overlaps = "box" not in one or iou(np.trunc(one["box"]), np.trunc([other["box"]]))[0] >= 0.9
    return overlaps and all(one[key] == other[key] for key in other.keys() - {"score", "box"})
