"""Whole tasks: each module here gives the stages a model to export, and samples from text, images or audio.

This module is light, as `plan` reads it. `load` serves the engine of a task.
"""

from __future__ import annotations

import importlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config import locations
from pipeline.config.model import DataSettings, SourceSettings
from pipeline.config.task_kinds import NEED_TRANSFORMERS

if TYPE_CHECKING:
    from pipeline.data.feeds import Dataset
    from pipeline.runtime.engine import Where
    from pipeline.tasks.serving import Task

__all__ = ["load"]


def load(path: str | Path, device: Where = 0, **options: Any) -> Task:
    """Load a hub model's engine with its tokenizer or processor. This takes the options of `Engine.load`."""
    return importlib.import_module(f"{__name__}.serving").Task.load(Path(path), device, **options)  # type: ignore[no-any-return]


def named(task: str | None) -> Any:
    """Return the module with a task's `model`, `dataset` and `library_call`. With no task, a model is as it is."""
    name = "pretrained" if task in (None, "classification") else str(task).replace("-", "_")
    return importlib.import_module(f"{__name__}.{name}")


def libraries(source: SourceSettings) -> list[str]:
    """Return those whose versions can change a task's results."""
    own = {
        "reranking": ["sentence_transformers"],
        "speech-to-text": ["soundfile", "soxr"],
    }
    return ["transformers", *own.get(str(source.task), [])] if source.task in NEED_TRANSFORMERS else []


def optional_libraries(source: SourceSettings) -> frozenset[str]:
    """Return those that count where they are installed."""
    is_a_checkpoint = source.task == "detection" and source.source.endswith(".pt")
    return frozenset(["ultralytics"] * is_a_checkpoint + ["sentence_transformers"] * (source.task == "embedding"))


def dataset(source: SourceSettings, settings: DataSettings) -> Dataset:
    from pipeline.data import folders
    from pipeline.data.feeds import Dataset
    from pipeline.detection import box_labels

    if locations.is_pretrained(source.source) and (source.task or folders.for_a_processor(settings)):
        return named(source.task).dataset(source, settings)  # type: ignore[no-any-return]
    is_a_checkpoint = source.task == "detection" and locations.is_ultralytics(Path(source.source))
    data = box_labels.dataset(settings) if settings.labels else Dataset(settings)
    if not is_a_checkpoint:
        return data
    has_one_size = settings.images and settings.images.resize != "fit"
    return replace(
        data, task=named(source.task).described(source), limits=named(None).IMAGE_BATCHES if has_one_size else {}
    )
