"""Take a window of prompts or recordings through a decoder, in batches, to their texts."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.files import read_json
from pipeline.runtime import DeviceArray, Engine, cuda, generation
from pipeline.runtime.manifest import Array
from pipeline.tasks import audio, routes, text
from pipeline.tasks.processors import Pretrained
from pipeline.tasks.spectrogram import Spectrogram

_MOST_SECONDS = 1800  # of the recordings that are in memory together, beside the first


def _saved_spectrogram(found: Pretrained) -> Spectrogram:
    with found.loading("the audio processor of "):
        return Spectrogram(read_json(Path(found.location, "preprocessor_config.json")))


class Writer:
    """`engines` is a decoder, after its encoder if it has one."""

    def __init__(self, engines: Sequence[Engine], folders: Sequence[Path], cores: Executor) -> None:
        self._engines, self._decoder, self._cores = engines, engines[-1], cores
        found = [routes.saved_processor(folder, e.manifest) for folder, e in zip(folders, engines, strict=True)]
        self._plain = text.plain_tokenizer(found[-1], self._decoder.manifest.task)
        self._tokenizer, self._lock = self._plain or found[-1].tokenizer, threading.Lock()
        self._spectrogram = _saved_spectrogram(found[0]) if len(engines) > 1 else None
        self.window = generation.batch_sizes(self._decoder.manifest)[-1]

    def check(self, most: int | None, language: str | None) -> None:
        if most is not None and most < 0:
            raise InputError(f"max_new_tokens is {most}. Give a count, or None to fill the cache.")
        known = self._decoder.manifest.task.get("languages") or ["en"]
        if self._spectrogram and language and language not in known:
            raise InputError(f"The model has no language '{language}'. Choose from: {', '.join(known)}.")

    def texts(self, samples: Sequence[Any], most: int | None, language: str | None) -> list[str]:
        if not self._spectrogram:
            return [
                each
                for some, rows in self._batches(self._prompts(list(map(text.checked, samples))))
                for each in self._written(generation.Decoding(self._decoder, rows), some, most)
            ]
        files = list(map(routes.as_file, samples))
        ends = itertools.accumulate(map(audio.seconds, files))
        groups = itertools.groupby(zip(files, ends, strict=True), lambda pair: pair[1] // _MOST_SECONDS)
        return [each for _, own in groups for each in self._transcripts([file for file, _ in own], most, language)]

    def _prompts(self, samples: list[str]) -> list[list[int]]:
        if self._plain:
            return [each.ids for each in self._plain.encode_batch_fast(samples)]
        with self._lock:
            return list(self._tokenizer(samples)["input_ids"])

    def _transcripts(self, files: Sequence[Path | bytes], most: int | None, language: str | None) -> list[str]:
        assert self._spectrogram
        recordings, written = list(self._cores.map(self._spectrogram.pieces, files)), []
        for some, rows in self._batches([piece for pieces in recordings for piece in pieces]):
            heard = self._heard(self._cores.map(self._spectrogram, some), rows)
            decoding = generation.Decoding(self._decoder, rows, **heard)
            written += self._written(decoding, decoding.speech_prompts(len(some), language), most)
        parts = iter(written)
        return ["".join(next(parts) for _ in pieces) for pieces in recordings]

    def _batches(self, samples: Sequence[Any]) -> Iterator[tuple[Sequence[Any], int]]:
        while samples:
            rows = generation.rows_for(self._decoder.manifest, len(samples))
            yield samples[:rows], rows
            samples = samples[rows:]

    def _heard(self, spectrograms: Iterator[Array], rows: int) -> dict[str, Any]:
        """Return the encoder's output, which stays on the GPU. One piece is work enough for a call."""
        encoder = self._engines[0]
        (taken,), (given,) = encoder.manifest.inputs, encoder.manifest.outputs
        feeds = ({taken.name: features} for features in spectrograms)
        if not encoder.device:
            each = [encoder(feed)[given.name] for feed in feeds]
            return {given.name: np.concatenate(each + each[-1:] * (rows - len(each)))}
        if rows == 1:
            return encoder(encoder.to_device(next(feeds)))
        with encoder.device:
            heard = DeviceArray(encoder.device, (rows, *map(int, given.shape[1:])), np.dtype(given.dtype))
            cuda.fill_with_zeros(heard.memory.address, heard.memory.size, cuda.DEFAULT_STREAM)
            cuda.synchronize(cuda.DEFAULT_STREAM)
        for row, feed in enumerate(feeds):  # a call with an input on the host returns when it has finished
            encoder(feed, out={given.name: heard.rows(row, 1)})
        return {given.name: heard}

    def _written(self, decoding: generation.Decoding, prompts: Sequence[list[int]], most: int | None) -> list[str]:
        """Some tokenizers drop the space before their first token, so the prompt is decoded with it."""
        wholes = [prompt + made for prompt, made in zip(prompts, decoding.generate(prompts, most), strict=True)]
        if self._spectrogram and self._plain:  # the tokens after `<|notimestamps|>` are timestamps
            last = self._decoder.manifest.task["start"][-1]
            wholes = [[token for token in whole if token <= last] for whole in wholes]
        decoded = functools.partial(self._tokenizer.decode, skip_special_tokens=True)
        with self._lock:
            return [decoded(whole).removeprefix(decoded(own)) for own, whole in zip(prompts, wholes, strict=True)]
