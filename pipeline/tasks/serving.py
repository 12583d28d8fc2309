"""Call a task's engines with text, images or audio. This needs Transformers' tokenizers, and none of its models."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import tasks
from pipeline.data import folders
from pipeline.errors import EngineError, InputError
from pipeline.runtime import Engine, generation
from pipeline.runtime.manifest import Arrays
from pipeline.tasks.processors import Pretrained

_SPEECH = "speech-to-text"


def folders_of(path: Path) -> list[Path]:
    """Return the folders of an engine's parts, which are beside each other, or else its own."""
    parts = [path.with_name(f"{path.name}.{part}") for part in tasks.PARTS[_SPEECH]]
    return parts if not path.exists() and any(part.exists() for part in parts) else [path]


class Task:
    """Create it with `pipeline.tasks.load`. Threads may share it."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines, self._facts = list(engines), engines[-1].manifest.task
        name = engines[-1].manifest.name
        if not self._facts:
            raise EngineError(f"Engine '{name}' has no task. Add `task` to its model, or use `Engine.load`.")
        if self._facts["name"] == _SPEECH and len(engines) == 1:
            raise EngineError(f"Engine '{name}' is one part of a model. Load its folder's name without that ending.")
        origins = [
            (engine.manifest.task.get("location"), engine.manifest.provenance.get("revision")) for engine in engines
        ]
        if len(set(origins)) > 1:
            raise EngineError(f"The parts of '{name}' come from different models. Run `dvc repro`, or `dvc checkout`.")
        self._pretrained = Pretrained(self._facts["location"], self._facts["revision"])

    @classmethod
    def load(cls, path: Path, device: int, **options: Any) -> Task:
        with contextlib.ExitStack() as opened:
            task = cls([opened.enter_context(Engine.load(folder, device, **options)) for folder in folders_of(path)])
            opened.pop_all()
        return task

    def __call__(self, samples: Sequence[str | Path]) -> Arrays:
        """Return the outputs for some texts, or for the `Path`s of images or audio, with one row for each."""
        if self._facts["name"] in ("generation", _SPEECH):
            raise InputError("This engine generates text. Call `generate`.")
        if isinstance(samples, str | Path) or not samples:
            raise InputError("Pass a list of at least one text, or of the Paths of images or audio.")
        manifest, results = self.engines[0].manifest, []
        most = manifest.dims["batch"].max if "max_length" in self._facts and "batch" in manifest.dims else 1
        for first in range(0, len(samples), most):
            feed = self._feed(samples[first : first + most])
            results.append(self.engines[0]({t.name: feed[t.name] for t in manifest.inputs}))
        if any(array.shape[1:] != results[0][name].shape[1:] for result in results for name, array in result.items()):
            raise InputError(f"The outputs have other shapes in each batch. Pass at most {most} samples at a time.")
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def _feed(self, samples: Sequence[str | Path]) -> Arrays:
        if "max_length" in self._facts:
            manifest = self.engines[0].manifest
            axis = manifest.inputs[0].shape[1]
            return self._pretrained.tokens(
                list(map(str, samples)), manifest.dims[axis].max if isinstance(axis, str) else axis
            )
        file = Path(samples[0])
        return (
            self._pretrained.pixels(file)
            if file.suffix.lower() in folders.IMAGE_SUFFIXES
            else self._pretrained.features(file)
        )

    def generate(self, sample: str | Path, max_new_tokens: int | None = None, language: str | None = None) -> str:
        """Return the greedy continuation of a prompt, or the transcript of an audio file."""
        decoder, tokenizer = self.engines[-1], self._pretrained.tokenizer
        if self._facts["name"] == "generation":
            others, prompt = {}, tokenizer(str(sample))["input_ids"]
        elif self._facts["name"] == _SPEECH:
            encoder = self.engines[0]
            others = encoder(encoder.to_device(self._pretrained.features(Path(sample))))
            prompt = generation.speech_prompt(decoder.session(), self._facts, language, **others)
        else:
            raise InputError("This engine generates no text. Call it with a list of samples.")
        made = generation.generate(decoder.session(), self._facts, prompt, max_new_tokens, **others)
        # Some tokenizers drop the space before their first token, so the prompt is decoded with it.
        before, whole = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in (prompt, prompt + made))
        return str(whole.removeprefix(before))

    def close(self) -> None:
        for engine in self.engines:
            engine.close()

    def __enter__(self) -> Task:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
