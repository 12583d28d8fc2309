"""Generating text, and transcribing speech."""

from __future__ import annotations

import difflib
import functools
import importlib.util
import itertools
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import transformers

from benchmarks.jobs import contest
from benchmarks.jobs.contest import Job, agreement
from pipeline.tasks import audio
from pipeline.tasks.spectrogram import Spectrogram

GPT, WHISPER = "distilbert/distilgpt2", "openai/whisper-base"
_RATE, _CLIPS, _SPOKEN_TOKENS = 16000, 64, 128


def prompts(sentences: Sequence[str]) -> list[str]:
    return [" ".join(text.split()[:8]).rstrip(".") for text in random.Random(0).sample(sentences, 32)]


def clips(speech: Path, folder: Path) -> list[Path]:
    """Cut clips of 5 to 20 s from some recordings."""
    folder.mkdir(parents=True, exist_ok=True)
    whole, draw = np.concatenate([audio.sound(file, _RATE) for file in sorted(speech.iterdir())]), random.Random(0)
    for number in range(_CLIPS):
        start = draw.randrange(len(whole) - (length := draw.randint(5 * _RATE, 20 * _RATE)))
        soundfile.write(folder / f"{number:02}.wav", whole[start : start + length], _RATE)
    return sorted(folder.glob("*.wav"))


def _as_close_as_the_peer(exact: Sequence[str], ours: Sequence[str], theirs: Sequence[str]) -> dict[str, float]:
    """A near-tie changes a text from there on. So count the words that each side shares with the fp32 model."""

    def shared(texts: Sequence[str]) -> float:
        pairs = zip(exact, texts, strict=True)
        return float(np.mean([difflib.SequenceMatcher(None, a.split(), b.split(), False).ratio() for a, b in pairs]))

    same = sum(a.strip() == b.strip() for a, b in zip(exact, ours, strict=True)) / len(exact)
    found = {"same_text_as_fp32": same, "words_as_fp32": shared(ours), "peer_words_as_fp32": shared(theirs)}
    return agreement(found, found["words_as_fp32"] >= min(found["peer_words_as_fp32"], 0.98) - 0.02)


def generation(model: str, sentences: Sequence[str]) -> list[Job]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def load() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(model).to(contest.GPU)

    def written(net: Any, texts: list[str], count: int, **options: Any) -> list[str]:
        given = tokenizer(texts, padding=True, return_tensors="pt").to(contest.GPU)
        made = net.generate(
            **given, do_sample=False, max_new_tokens=count, pad_token_id=tokenizer.eos_token_id, **options
        )
        return list(tokenizer.batch_decode(made[:, given["input_ids"].shape[1] :], skip_special_tokens=True))

    exact, eager = load(), load().half()

    def job(name: str, texts: list[str], count: int) -> Job:
        static = functools.partial(written, load().half(), texts, count, cache_implementation="static")
        peers = {
            "Transformers": {len(texts): functools.partial(written, eager, texts, count)},
            "Transformers, compiled with a static cache": {len(texts): static},
        }
        check = functools.partial(_as_close_as_the_peer, written(exact, texts, count))
        return Job(name, len(texts), lambda task: task.generate(texts, count), peers, check)

    long = tokenizer.decode(tokenizer(" ".join(sentences[4000:4100]))["input_ids"][:220])
    short = "The best way to learn a language is"
    return [
        job("generate-short", [short], 64),
        job("generate-long", [long], 16),
        job("generate-batch", prompts(sentences), 32),
    ]


def transcription(model: str, paths: list[Path]) -> list[Job]:
    processor, pool = transformers.AutoProcessor.from_pretrained(model), ThreadPoolExecutor()

    def load() -> Any:
        return transformers.WhisperForConditionalGeneration.from_pretrained(model).to(contest.GPU)

    def waves() -> list[Any]:
        return list(pool.map(lambda path: soundfile.read(path, dtype="float32")[0], paths))

    def written(net: Any, size: int) -> list[str]:
        texts, sounds = [], waves()
        for first in range(0, len(paths), size):
            given = processor.feature_extractor(
                sounds[first : first + size], sampling_rate=_RATE, return_tensors="pt", device=contest.GPU
            )
            features = given["input_features"].to(contest.GPU, net.dtype)
            made = net.generate(
                features, max_new_tokens=_SPOKEN_TOKENS, task="transcribe", force_unique_generate_call=True
            )
            texts += processor.batch_decode(made, skip_special_tokens=True)
        return texts

    spectrogram = Spectrogram(processor.feature_extractor.to_dict())

    def spectrograms() -> list[Any]:
        return list(pool.map(spectrogram, waves()))

    peers = {"Transformers": {_CLIPS: functools.partial(written, load().half(), _CLIPS)}}
    if importlib.util.find_spec("faster_whisper"):
        peers["faster-whisper"] = _faster_whisper(model, paths[0].parent.with_name("ctranslate2"), waves)
    check = functools.partial(_as_close_as_the_peer, written(load(), _CLIPS))
    alone = {"spectrogram": spectrograms}
    return [
        Job("transcribe", len(paths), lambda task: task.generate(paths, _SPOKEN_TOKENS), peers, check, lambda _: alone)
    ]


def _faster_whisper(model: str, folder: Path, waves: contest.Call) -> dict[int, Any]:
    """Its batches are the parts of one recording, so the clips are joined, and marked by their times."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    TransformersConverter(model, copy_files=["tokenizer.json"]).convert(str(folder), force=True)
    batched = BatchedInferencePipeline(WhisperModel(str(folder), contest.GPU, compute_type="float16"))
    options = {"beam_size": 1, "temperature": 0, "multilingual": True, "max_new_tokens": _SPOKEN_TOKENS}

    def run(size: int) -> list[str]:
        ends = np.cumsum([0, *map(len, sounds := waves())]) / _RATE
        times = [{"start": start, "end": end} for start, end in itertools.pairwise(ends)]
        found = batched.transcribe(np.concatenate(sounds), clip_timestamps=times, batch_size=size, **options)[0]
        return [segment.text for segment in found]

    return {size: functools.partial(run, size) for size in (32, _CLIPS)}
