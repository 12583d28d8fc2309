"""Where a driver keeps the files of its jobs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.dependencies.memo import Memo
from pipeline.workflow.key import Key

if TYPE_CHECKING:
    from pipeline.data.feeds import Dataset
    from pipeline.sources.base import Source


@dataclass(frozen=True)
class RawSamples:
    """A caller's list of texts, images or recordings, written to a folder."""

    folder: Path


@dataclass
class Objects:
    """What a Python caller has passed in place of the files and functions that settings name."""

    model: object | None = None
    samples: Dataset | RawSamples | None = None
    functions: Mapping[str, Callable[..., object]] = field(default_factory=dict)  # `compare` and `metric`
    adopted: Source | None = None  # the copy of `model` that the steps share


class Workspace(abc.ABC):
    root: Path  # the folder that relative paths start from
    replan = "Run `dvc repro`, or this command without --planned."  # the advice for an outdated plan
    objects = Objects()
    own_process = True  # no other program runs in this process

    @property
    @abc.abstractmethod
    def memo(self) -> Memo: ...

    @property
    def generated(self) -> Sequence[Path]:
        """All that the jobs write. What the user's code reads of it does not count."""
        return ()

    @abc.abstractmethod
    def output(self, stage: str, name: str) -> Path: ...

    @abc.abstractmethod
    def draft(self, job: str) -> Path:
        """Return a folder for a job's output, until that is whole."""

    @abc.abstractmethod
    def recorded(self, stage: str, name: str) -> Key | None:
        """Return a job's key in the last plan."""

    def digest(self, stage: str, name: str) -> str | None:
        """Hash a job's output."""
        return self.memo.digest(folder) if (folder := self.output(stage, name)).is_dir() else None
