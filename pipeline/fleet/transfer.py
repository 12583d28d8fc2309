"""Work out what a job takes along, and put what it brings back in place."""

from __future__ import annotations

import functools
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
from pipeline.plan.key import Key
from pipeline.plan.layout import Layout
from pipeline.plan.params import Params
from pipeline.plan.planner import Plan
from pipeline.user import modules

_MOST_STAND_INS, _STAND_INS_A_FOLDER = 5000, 100
_IMPORTED = (".py", ".pyc", ".so", ".pyd")


class Transfer:
    """Each file or folder goes into Ray's store once, and stays while a job still needs it. Locally nothing travels."""

    def __init__(self, ray: Any, params: Params, plan: Plan, local: bool) -> None:
        self._ray, self._layout, self._local = ray, Layout(params.root), local
        self._common = [params.document.path.absolute().parent.resolve() / params.document.path.name, self._layout.keys]
        self._top = modules.repository(params.root)
        files = {path for key in plan.values() for path in self._files(key)}
        self._base = Path(os.path.commonpath([self._top, *files]))
        self._stored: dict[Path, Any] = {}

    def _files(self, key: Key) -> list[Path]:
        return [Path(os.path.normpath(self._layout.root / path)) for path in key.files]

    def _needs(self, key: Key) -> list[Path]:
        return [*self._common, *self._files(key), *(self._layout.output(*job) for job in key.reads())]

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._base).as_posix()

    def request(self, key: Key, commands: tuple[str, ...], sees_gpu: bool) -> JobRequest:
        # A package of the user's that is installed as editable must come from the copy, and not the worker's own.
        folders = (Path(entry).resolve() for entry in sys.path if entry)
        own = [f for f in folders if f.is_relative_to(self._base) and not modules.is_installed(f)]
        return JobRequest(
            commands,
            project=self._relative(self._layout.root),
            repository=self._relative(self._top),
            output=self._relative(self._layout.output(key.stage, key.name)),
            python_path=() if self._local else tuple(map(self._relative, own)),
            environment=({} if sees_gpu else {"CUDA_VISIBLE_DEVICES": ""}) | ({VERBOSE: "1"} if is_verbose() else {}),
            in_place=str(self._base) if self._local else None,
        )

    def inputs(self, key: Key) -> list[Any]:
        if self._local:
            return []
        for path in self._needs(key):
            if path not in self._stored:
                self._stored[path] = self._ray.put(file_bundle.pack(self._base, [path]))
        return [*([self._stand_ins] if key.files else []), *(self._stored[path] for path in self._needs(key))]

    @functools.cached_property
    def _stand_ins(self) -> Any:
        """Empty files for the rest of the repository. Code that reads one only where it exists then fails."""
        ours = {self._layout.artifacts, self._layout.keys, modules.PIPELINE}
        found: list[Path] = []
        for folder, folders, files in os.walk(self._top):
            passed_over = "pyvenv.cfg" in files or Path(folder) in ours or len(found) > _MOST_STAND_INS
            folders[:] = [] if passed_over else sorted(filter(is_visible, folders))
            names = () if passed_over else sorted(f for f in files if is_visible(f) and not f.endswith(_IMPORTED))
            found += [Path(folder, name) for name in names[:_STAND_INS_A_FOLDER]]
        return self._ray.put(dict.fromkeys(map(self._relative, found), file_bundle.EMPTY))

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
