"""Work out what a job takes along, and put what it brings back in place."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pipeline.console import VERBOSE, is_verbose
from pipeline.files import is_visible, replacing
from pipeline.fleet import file_bundle
from pipeline.fleet.file_bundle import FileBundle
from pipeline.fleet.worker import JobRequest
from pipeline.project.layout import Layout
from pipeline.project.params import Params
from pipeline.project.planner import Plan
from pipeline.user import modules
from pipeline.workflow.key import Key


class Transfer:
    """Each file or folder goes into Ray's store once, and stays while a job still needs it. Locally nothing travels."""

    def __init__(self, ray: Any, params: Params, plan: Plan, local: bool) -> None:
        self._ray, self._layout, self._local = ray, Layout(params.root), local
        self._common = [params.document.path.absolute().parent.resolve() / params.document.path.name]
        self._top = modules.repository(params.root)
        files = {path for key in plan.values() for path in self._files(key)}
        self._sources = Path(os.path.commonpath([self._top, *files]))
        # A worker's copy has the project's whole path, so that no `..` leads out of it to the worker's own files.
        self._base = Path(self._top.anchor)
        self._stored: dict[Path, Any] = {}

    def _files(self, key: Key) -> list[Path]:
        return [Path(os.path.normpath(self._layout.root / path)) for path in key.files]

    def _read(self, key: Key) -> list[Path]:
        """Return what a job has been seen to read, as far as a copy of the project can hold it."""
        relative = (
            name for name, state in key.traced.items() if state and name[0] not in "$~" and not Path(name).is_absolute()
        )
        paths = (Path(os.path.normpath(self._layout.root / name)) for name in relative)
        ours = (self._layout.artifacts, self._layout.keys, self._layout.reports)
        # A folder that holds the project is not sent whole.
        own = (list(p.iterdir()) if self._layout.root.is_relative_to(p) else [p] for p in paths if p.exists())
        return [p for group in own for p in group if p not in ours and (len(group) == 1 or is_visible(p.name))]

    def _needs(self, key: Key) -> list[Path]:
        outputs = (self._layout.output(*job) for job in key.reads())
        return [*self._common, *self._files(key), *self._read(key), *outputs]

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._base).as_posix()

    def request(self, key: Key, commands: tuple[str, ...], sees_gpu: bool) -> JobRequest:
        # A package of the user's that is installed as editable must come from the copy, and not the worker's own.
        folders = (Path(entry).resolve() for entry in sys.path if entry)
        own = [f for f in folders if f.is_relative_to(self._sources) and not modules.is_installed(f)]
        return JobRequest(
            commands,
            project=self._relative(self._layout.root),
            repository=self._relative(self._top),
            output=self._relative(self._layout.output(key.stage, key.name)),
            key=self._relative(self._layout.key(key.stage, key.name)),
            python_path=() if self._local else tuple(map(self._relative, own)),
            environment={
                **{name[1:]: os.environ.get(name[1:]) for name in key.traced if name[0] == "$"},
                **({} if sees_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
                **({VERBOSE: "1"} if is_verbose() else {}),
            },
            in_place=str(self._base) if self._local else None,
        )

    def inputs(self, key: Key) -> list[Any]:
        if self._local:
            return []
        for path in self._needs(key):
            if path not in self._stored:
                self._stored[path] = self._ray.put(file_bundle.pack(self._base, [path]))
        keys = self._ray.put(file_bundle.pack(self._base, [self._layout.keys]))  # earlier jobs have added to theirs
        return [keys, *(self._stored[path] for path in self._needs(key))]

    def land(self, key: Key, output: FileBundle) -> None:
        """Write a job's output in one step, with the stamp that its worker gave it."""
        if not self._local:
            with replacing(self._layout.output(key.stage, key.name), self._layout.draft(str(key))) as folder:
                file_bundle.unpack(output, folder)

    def keep_for(self, keys: Iterable[Key]) -> None:
        needed = {path for key in keys for path in self._needs(key)}
        self._stored = {path: stored for path, stored in self._stored.items() if path in needed}


def refuse_absolute_paths(params: Params) -> None:
    """A worker would open its own file of that name, and not the one that the plan has hashed."""
    named = {("models", name): [m.source, m.data, m.weights, *m.deps] for name, m in params.models.items()}
    named |= {("engines", name): [*e.plugins, e.network, *e.tolerances.deps] for name, e in params.engines.items()}
    for owner, texts in named.items():
        for text in filter(None, texts):
            if PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute():
                problem = f"{text} is an absolute path, and workers share no disk. Write it relative to this file."
                raise params.document.error(owner, problem)
