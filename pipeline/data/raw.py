"""Samples as users have them: texts, pairs of texts, and the files or the bytes of images and recordings."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from pipeline.config.model import DataSettings
from pipeline.config.task_kinds import ONLY_PAIRS, PAIRED
from pipeline.data import folders, texts
from pipeline.errors import BadSetting
from pipeline.files import copy_file, visible_files

Sample = texts.Text | Path | bytes
FOLDER = "raw"  # in the output of `reference`
_TEXTS = "texts.jsonl"
_MOST_TEXTS = 4096


def are_raw(samples: object) -> bool:
    """Whether a list holds such samples, and not arrays."""
    if not isinstance(samples, list | tuple) or not samples:
        return False
    return texts.is_text(samples[0]) or isinstance(samples[0], os.PathLike | bytes)


def kind_of(samples: Sequence[Any]) -> str:
    """Return `text`, `images` or `audio`. A string is a path where it names such a file."""
    first = samples[0]
    if isinstance(first, bytes):
        return "images" if is_image(first) else "audio"
    kind = (folders.by_kind([Path(first)]) or ["text"])[0] if isinstance(first, str | os.PathLike) else "text"
    is_a_file = not isinstance(first, list | tuple) and os.path.isfile(first)  # noqa: PTH113
    if kind == "text" and is_a_file and folders.by_kind([Path(first)]):
        raise BadSetting(("data",), f"{first} is a file of texts. Pass its path itself, or a list of the texts.")
    return kind if is_a_file or not any(map(str.isspace, str(first))) else "text"


def is_image(sample: Path | bytes) -> bool:
    if isinstance(sample, Path):
        return sample.suffix.lower() in folders.IMAGE_SUFFIXES
    try:
        Image.open(io.BytesIO(sample)).close()
    except Exception:  # each decoder raises its own kinds
        return False
    return True


def write(samples: Sequence[Any], folder: Path, kind: str) -> None:
    """Write a folder from which `data` would read the same samples, in the same order."""
    folder.mkdir()
    for number, sample in enumerate(samples):
        is_a_file = isinstance(sample, str | os.PathLike) and os.path.isfile(sample)  # noqa: PTH113
        if not (texts.is_text(sample) if kind == "text" else is_a_file or isinstance(sample, bytes)):
            wanted = "a text or a pair of texts" if kind == "text" else f"an existing file of {kind}"
            raise BadSetting(("data",), f"sample {number + 1}, {sample!r:.80}, is not {wanted}. Correct the list.")
        if kind == "text":
            continue
        name = f"{number:06}-{'bytes' if isinstance(sample, bytes) else Path(sample).stem[:80]}"
        # The decoders go by a file's content.
        file = folder / (name + (folders.IMAGE_SUFFIXES if kind == "images" else folders.AUDIO_SUFFIXES)[0])
        file.write_bytes(sample) if isinstance(sample, bytes) else copy_file(Path(sample), file)
    if kind == "text":
        texts.write(samples, folder / _TEXTS)


def texts_of(settings: DataSettings, task: str | None, most: int) -> list[Any]:
    """Return the first texts that `data` names, singly or in pairs as a task takes them."""
    kind, files = folders.for_a_processor(settings) or ("", [])
    return list(itertools.islice(read_texts(files, task), most)) if kind == "text" else []


def read_texts(files: Sequence[Path], task: str | None) -> Iterator[texts.Text]:
    samples = texts.read(files, as_pairs=task in ONLY_PAIRS)
    return samples if task in PAIRED else texts.singly(samples)


def of(settings: DataSettings, task: str | None) -> list[Any]:
    """Return the first samples that `data` names, or none if they are arrays."""
    if settings.images:
        return folders.sample_files(settings)[: settings.max_samples]
    kind, files = folders.for_a_processor(settings) or ("", [])
    if kind == "text":
        return texts_of(settings, task, min(settings.max_samples or _MOST_TEXTS, _MOST_TEXTS))
    return files[: settings.max_samples]


def read(paths: Iterable[Path], as_pairs: bool = False) -> Iterator[Sample]:
    """Yield the samples in some files and folders."""
    for path in paths:
        kind, files = folders.by_kind(visible_files(path) if path.is_dir() else [path]) or ("", [])
        yield from texts.read(files, as_pairs) if kind == "text" else files


def stored(reference: Path) -> list[Any]:
    """Return the samples in the output of `reference`. Only a task has any."""
    return list(read([reference / FOLDER])) if (reference / FOLDER).is_dir() else []
