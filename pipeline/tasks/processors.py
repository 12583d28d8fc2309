"""Turn text, images and audio into a model's inputs, with its own tokenizer or processor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.data import images
from pipeline.errors import PipelineError, require
from pipeline.runtime.manifest import Array, Arrays
from pipeline.user import code


@dataclass
class Pretrained:
    """Where a model of Transformers is: a repository on the hub, or a folder."""

    location: str
    revision: str | None = None
    lower_case: bool = False  # texts are made so first, whatever the tokenizer does

    @classmethod
    def of(cls, settings: SourceSettings) -> Pretrained:
        hub = locations.hub_model(settings.source)
        return cls(hub.repo if hub else settings.source, settings.revision)

    @property
    def library(self) -> Any:
        transformers = require("transformers", extra="hub")
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        return transformers

    def loading(self, what: str = "", advice: str = "") -> Any:
        return code.blaming(f"Loading {what}{self.location}", f"Check the name, the revision and the network. {advice}")

    def load(self, kind: str, what: str) -> Any:
        """Load one of Transformers' classes, and never code from the repository."""
        library = self.library
        with self.loading(f"the {what} of "):
            return getattr(library, kind).from_pretrained(
                self.location, revision=self.revision, trust_remote_code=False
            )

    def has_file(self, name: str) -> bool:
        if Path(self.location).is_dir():
            return Path(self.location, name).is_file()
        client = require("huggingface_hub", extra="hub")
        with self.loading():
            try:
                return bool(client.hf_hub_download(self.location, name, revision=self.revision))
            except client.errors.EntryNotFoundError:
                return False

    @cached_property
    def config(self) -> Any:
        return self.load("AutoConfig", "configuration")

    @cached_property
    def tokenizer(self) -> Any:
        return self.load("AutoTokenizer", "tokenizer")

    @cached_property
    def of_images(self) -> Any:
        return self.load("AutoImageProcessor", "image processor")

    @cached_property
    def of_audio(self) -> Any:
        return self.load("AutoFeatureExtractor", "audio processor")

    def tokens(self, texts: Sequence[str], max_length: int, padded: Callable[[int], int] = int) -> Arrays:
        """Texts are cut at `max_length`. `padded` gives the batch's length from that of its longest text."""
        found = self.tokenizer(
            [text.lower() if self.lower_case else text for text in texts], truncation=True, max_length=max_length
        )
        length = padded(max(map(len, found["input_ids"])))
        if all(len(own) == length for own in found["input_ids"]):
            return {name: np.array(rows, np.int64) for name, rows in found.items()}
        if self.tokenizer.pad_token is None:
            raise PipelineError("The model's tokenizer has no padding token. Prepare the samples in a `data` function.")
        return dict(self.tokenizer.pad(found, padding="max_length", max_length=length, return_tensors="np"))

    def pixels(self, file: Path) -> Arrays:
        return {
            name: np.asarray(a) for name, a in self.of_images(images.opened(file, "RGB"), return_tensors="np").items()
        }

    def features(self, file: Path) -> Arrays:
        extractor, wave = self.of_audio, sound(file, self.of_audio.sampling_rate)
        if len(wave) > (most := getattr(extractor, "n_samples", len(wave))):
            seconds = [round(count / extractor.sampling_rate, 1) for count in (len(wave), most)]
            raise PipelineError(f"{file} lasts {seconds[0]} s, and the model takes {seconds[1]} s. Cut it into pieces.")
        return dict(extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="np"))


def lines(files: Sequence[Path]) -> Iterator[str]:
    """Yield each line that is not blank."""
    for file in files:
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise PipelineError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from None
        if "\0" in text:
            raise PipelineError(f"{file} is not UTF-8 text, but likely UTF-16. Save it as UTF-8.")
        if not text.strip() and len(files) == 1:
            raise PipelineError(f"{file} has no text. Write one sample on each line.")
        yield from filter(None, map(str.strip, text.split("\n")))


def sound(file: Path, rate: int) -> Array:
    """Return an audio file as one channel, at a sampling rate."""
    soundfile, soxr = require("soundfile", extra="speech"), require("soxr", extra="speech")
    try:
        channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise PipelineError(f"{file} cannot be read as audio ({error}). Replace or remove it.") from None
    return np.asarray(soxr.resample(channels.mean(axis=1), own_rate, rate))
