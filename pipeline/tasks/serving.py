"""Call a task's engines with text, images or audio. This needs Transformers' tokenizers, and none of its models."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from pipeline.config.model import Images
from pipeline.data import folders, images
from pipeline.errors import EngineError, InputError
from pipeline.runtime import Engine, generation
from pipeline.runtime.engine import Where
from pipeline.runtime.manifest import Arrays, Manifest, Range
from pipeline.tasks import answers, text
from pipeline.tasks.answers import Answer
from pipeline.tasks.kinds import GENERATING, PARTS, PROCESSOR
from pipeline.tasks.processors import Pretrained

_SPEECH = "speech-to-text"


def folders_of(path: Path) -> list[Path]:
    """Return the folders of an engine's parts, which are inside its folder, or else its own."""
    parts = [path / str(part) for part in PARTS[_SPEECH]]
    return parts if any(part.is_dir() for part in parts) else [path.parent if path.is_file() else path]


class Inputs:
    """Turns samples into an engine's inputs, with the tokenizer or processor of the model that it was built from."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        if not manifest.task:
            raise EngineError(f"Engine '{manifest.name}' has no task, so it takes arrays. Add `task` to its model.")
        if not (manifest.preprocessing or (folder / PROCESSOR).is_dir()):
            raise EngineError(
                f"{folder} has no `{PROCESSOR}` folder. Copy the engine's whole folder, and if its model's "
                "`data` is arrays, set that to images or audio."
            )
        self._manifest, self.takes_text = manifest, "max_length" in manifest.task
        self.pretrained = Pretrained(str(folder.absolute() / PROCESSOR))

    @functools.cached_property
    def _format(self) -> text.TextFormat:
        return text.TextFormat(self.pretrained.tokenizer, self._manifest.task)

    def feed(self, samples: Sequence[str | Path]) -> Arrays:
        names = [tensor.name for tensor in self._manifest.inputs]
        if self.takes_text:
            axis = self._manifest.inputs[0].shape[1]
            sizes = self._manifest.dims[axis] if isinstance(axis, str) else Range(axis, (), axis)
            tokens = self._format.feed(list(map(text.checked, samples)), sizes.max, sizes.nearest)
            return {name: tokens[name] for name in names}
        each = list(map(self._of_file, map(Path, samples)))
        if not each[0].keys() >= set(names):
            raise InputError(
                f"The engine takes {', '.join(names)}, which {samples[0]} does not give. Pass another file."
            )
        if len({feed[names[0]].shape for feed in each}) > 1:
            raise InputError("The model's processor gives these files different sizes. Pass one at a time.")
        return {name: np.concatenate([feed[name] for feed in each]) for name in names}

    def _of_file(self, file: Path) -> Arrays:
        if settings := self._manifest.preprocessing:
            tensor = self._manifest.inputs[0]
            return {tensor.name: images.load(file, Images.model_validate(settings))[None].astype(tensor.dtype)}
        is_image = file.suffix.lower() in folders.IMAGE_SUFFIXES
        return self.pretrained.pixels(file) if is_image else self.pretrained.features(file)


class Task:
    """Create it with `pipeline.tasks.load`. Threads may share it."""

    def __init__(self, engines: Sequence[Engine], parts: Sequence[Path]) -> None:
        self.engines, self._facts = list(engines), engines[-1].manifest.task
        self._inputs, name = Inputs(parts[0], engines[0].manifest), engines[-1].manifest.name
        self._text = self._inputs if len(engines) == 1 else Inputs(parts[-1], engines[-1].manifest)
        if self._facts["name"] == _SPEECH and len(engines) == 1:
            raise EngineError(f"Engine '{name}' is one part of a model. Load the folder that holds both parts.")
        if (
            len({(engine.manifest.task.get("location"), engine.manifest.task.get("revision")) for engine in engines})
            > 1
        ):
            raise EngineError(f"The parts of '{name}' come from different models. Run `dvc repro`, or `dvc checkout`.")

    @classmethod
    def load(cls, path: Path, device: Where, **options: Any) -> Task:
        with contextlib.ExitStack() as opened:
            parts = folders_of(path)
            task = cls([opened.enter_context(Engine.load(part, device, **options)) for part in parts], parts)
            opened.pop_all()
        return task

    def _batches(self, samples: Sequence[str | Path]) -> Iterator[tuple[Sequence[str | Path], Arrays]]:
        manifest = self.engines[0].manifest
        sizes = manifest.dims.get("batch") or Range(1, (), 1)
        most = sizes.max if self._inputs.takes_text or len(manifest.dims) == 1 else sizes.min
        for first in range(0, len(samples), most):
            own = list(samples[first : first + most])
            outputs = self.engines[0](self._inputs.feed(own + own[-1:] * (sizes.nearest(len(own)) - len(own))))
            yield own, {name: array[: len(own)] for name, array in outputs.items()}

    def __call__(self, samples: Sequence[str | Path]) -> Arrays:
        """Return the outputs for some texts, or for the `Path`s of images or audio, with one row for each."""
        if self._facts["name"] in GENERATING:
            raise InputError("This engine generates text. Call `generate`.")
        if isinstance(samples, str | Path) or not len(samples):
            raise InputError("Pass a list of at least one text, or of the Paths of images or audio.")
        results = [outputs for _, outputs in self._batches(samples)]
        if any(array.shape[1:] != results[0][name].shape[1:] for result in results for name, array in result.items()):
            most = len(next(iter(results[0].values())))
            raise InputError(f"The outputs have other shapes in each batch. Pass at most {most} samples at a time.")
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def predict(self, samples: Sequence[str | Path], *, threshold: float | None = None) -> list[Answer]:
        """Return an answer for each sample: a vector, scored labels, boxes or a text.

        `threshold` is the least score of a box. By default it is that of the model's library.
        """
        if isinstance(samples, str | Path):
            raise InputError("Pass a list of texts, or of the Paths of images or audio.")
        if self._facts["name"] in GENERATING:
            return self.generate(samples)
        manifest = self.engines[0].manifest
        return [
            each for own, outputs in self._batches(samples) for each in answers.of(manifest, outputs, own, threshold)
        ]

    @overload
    def generate(self, sample: str | Path, max_new_tokens: int | None = ..., language: str | None = ...) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, sample: Sequence[str | Path], max_new_tokens: int | None = ..., language: str | None = ...
    ) -> list[str]: ...
    def generate(self, sample: Any, max_new_tokens: int | None = None, language: str | None = None) -> Any:
        """Return the greedy continuation of a prompt, or the transcript of an audio file. A list gives a list."""
        if isinstance(sample, list | tuple):
            return [self._generated(each, max_new_tokens, language) for each in sample]
        return self._generated(sample, max_new_tokens, language)

    def _generated(self, sample: str | Path, max_new_tokens: int | None, language: str | None) -> str:
        decoder, tokenizer = self.engines[-1], self._text.pretrained.tokenizer
        if self._facts["name"] == "generation":
            others, prompt = {}, tokenizer(text.checked(sample))["input_ids"]
        elif self._facts["name"] == _SPEECH:
            encoder = self.engines[0]
            others = encoder(encoder.to_device(self._inputs.feed([sample])))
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
