"""Work out what a job takes along, and put what it brings back in place."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pipeline.config.params import Params
from pipeline.files import replacing
from pipeline.fleet import parcels
from pipeline.fleet.parcels import Parcel
from pipeline.fleet.worker import Order
from pipeline.plan.key import Key
from pipeline.plan.layout import Layout
from pipeline.plan.planner import Plan
from pipeline.user import modules


class Shipping:
    """Each file or folder goes into Ray's store once, and stays while a job still needs it."""

    def __init__(self, ray: Any, params: Params, plan: Plan) -> None:
        self._ray, self._layout = ray, Layout(params.root)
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

    def order(self, key: Key, commands: tuple[str, ...], sees_gpu: bool) -> Order:
        # A package of the user's that is installed as editable must come from the copy, and not the worker's own.
        folders = (Path(entry).resolve() for entry in sys.path if entry)
        own = [f for f in folders if f.is_relative_to(self._base) and not modules.is_installed(f)]
        return Order(
            commands,
            project=self._relative(self._layout.root),
            repository=self._relative(self._top),
            output=self._relative(self._layout.output(key.stage, key.name)),
            python_path=tuple(map(self._relative, own)),
            environment={} if sees_gpu else {"CUDA_VISIBLE_DEVICES": ""},
        )

    def inputs(self, key: Key) -> list[Any]:
        for path in self._needs(key):
            if path not in self._stored:
                self._stored[path] = self._ray.put(parcels.pack(self._base, [path]))
        return [self._stored[path] for path in self._needs(key)]

    def keep_for(self, keys: Iterable[Key]) -> None:
        needed = {path for key in keys for path in self._needs(key)}
        self._stored = {path: stored for path, stored in self._stored.items() if path in needed}


def land(key: Key, output: Parcel, layout: Layout) -> None:
    """Write a job's output in one step, with the stamp that its worker gave it."""
    with replacing(layout.output(key.stage, key.name), layout.draft(str(key))) as folder:
        parcels.unpack(output, folder)


def refuse_absolute_paths(params: Params) -> None:
    """A worker would open its own file of that name, and not the one that the plan has hashed."""
    named = {("models", name): [m.source, m.data, m.weights, *m.deps] for name, m in params.models.items()}
    named |= {("engines", name): [*e.plugins, e.network, *e.tolerances.deps] for name, e in params.engines.items()}
    for owner, texts in named.items():
        for text in filter(None, texts):
            if PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute():
                problem = f"{text} is an absolute path, and workers share no disk. Write it relative to this file."
                raise params.document.error(owner, problem)
