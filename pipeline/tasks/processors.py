"""Turn text, images and audio into a model's inputs, with its own tokenizer or processor."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.errors import PipelineError, require
from pipeline.files import read_json
from pipeline.runtime.manifest import Array, Arrays
from pipeline.tasks import audio
from pipeline.user import code


@dataclass
class Pretrained:
    """Where a model of Transformers is: a repository on the hub, or a folder."""

    location: str
    revision: str | None = None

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

    def file(self, name: str) -> Path | None:
        """Return None only where the model is known to lack the file."""
        if Path(self.location).is_dir():
            return path if (path := Path(self.location, name)).is_file() else None
        client = require("huggingface_hub", extra="hub")
        with self.loading(f"{name} of ", "The hub's cache does not say whether the model has that file."):
            try:
                return Path(client.hf_hub_download(self.location, name, revision=self.revision))
            except client.errors.LocalEntryNotFoundError:  # the hub did not answer, or a mirror did in its own way
                if not self._lacks(client, name):
                    raise
            except client.errors.EntryNotFoundError:
                pass
        return None

    def _lacks(self, client: Any, name: str) -> bool:
        """The cache may have noted that a file is missing, or have the list of all files."""
        if client.try_to_load_from_cache(self.location, name, revision=self.revision) is not None:
            return True
        with contextlib.suppress(client.errors.CachedRepoTreeNotFoundError):
            return all(file.path != name for file in client.get_cached_repo_tree(self.location, revision=self.revision))
        return name not in client.list_repo_files(self.location, revision=self.revision)

    def json(self, name: str) -> Any:
        with self.loading(f"{name} of "):
            return read_json(path) if (path := self.file(name)) else {}

    @property
    def is_timm(self) -> bool:
        return bool(self.config.model_type == "timm_wrapper")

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

    def pixels(self, image: Image.Image) -> Arrays:
        kind = "pt" if type(self.of_images).__name__.startswith("Timm") else "np"
        return {name: np.asarray(array) for name, array in self.of_images(image, return_tensors=kind).items()}

    def features(self, file: Path | bytes) -> Arrays:
        extractor, wave = self.of_audio, audio.sound(file, self.of_audio.sampling_rate)
        if len(wave) > (most := getattr(extractor, "n_samples", len(wave))):
            seconds = [round(count / extractor.sampling_rate, 1) for count in (len(wave), most)]
            name = "It" if isinstance(file, bytes) else file
            raise PipelineError(f"{name} lasts {seconds[0]} s, and the model takes {seconds[1]} s. Cut it into pieces.")
        return self.features_of(wave)

    def features_of(self, wave: Array | list[Array]) -> Arrays:
        return dict(self.of_audio(wave, sampling_rate=self.of_audio.sampling_rate, return_tensors="np"))
