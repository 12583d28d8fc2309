"""An engine with a `target` is made on that kind of GPU. Other machines keep it while it is current, or skip it."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Iterable

from pipeline.config.engine import EngineSettings
from pipeline.errors import SettingsError, suggest
from pipeline.files import hash_json
from pipeline.project.layout import Layout
from pipeline.project.params import Params
from pipeline.runtime.manifest import Gpu
from pipeline.workflow import stamps
from pipeline.workflow.declarations import ENGINE_STEPS, STEPS
from pipeline.workflow.key import Key

_VARIABLE = "TRT_PIPELINE_TARGET"


def is_here(wanted: str, gpu: Gpu | None) -> bool:
    def words(name: str) -> list[str]:
        return [word for word in name.lower().split() if word != "nvidia"]

    return gpu is not None and words(wanted) == words(gpu.name)


def limit(params: Params, stated: str | None) -> str | None:
    """Return the one target that the gate or the package is limited to."""
    chosen = os.environ.get(_VARIABLE)
    if chosen and chosen not in params.targets:
        raise SettingsError(
            f"{_VARIABLE} is '{chosen}', which is not under `targets`. {suggest(chosen, params.targets)}"
        )
    return chosen or stated


def fingerprint(engine: EngineSettings, gpu: str, earlier: Iterable[Key], files: object) -> str:
    """Hash an engine's settings and inputs, in a way that every machine can."""
    inputs = [key.planned_digest for key in earlier if (STEPS[key.stage].per, key.name) == ("model", engine.model)]
    return hash_json([gpu, engine.model_dump(mode="json", exclude_defaults=True), inputs, files])


def claimed(keys: Iterable[Key], gpu: str, made_from: str) -> list[Key]:
    """Tie an engine's keys to their GPU. The last also gets a hash of the engine's settings and inputs."""
    *earlier, last = (key.with_settings(target=gpu) for key in keys)
    return [*earlier, last.with_settings(made_from=made_from)]


class Kept:
    """The engines that other machines have made."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def keys(self, name: str, made_from: str, traced_now: Callable[[Key], object]) -> list[Key] | None:
        """Return an engine's recorded keys, if it was finished from the same settings and inputs."""
        found = [key for stage in ENGINE_STEPS if (key := self._layout.recorded(stage, name))]
        current = len(found) == len(ENGINE_STEPS) and found[-1].settings.made_from == made_from
        return (
            found if current and traced_now(found[-1]) == found[-1].traced and all(map(self._has_run, found)) else None
        )

    def _has_run(self, key: Key) -> bool:
        """In a clone that has not pulled, only dvc.lock tells: it lists the MD5 of each key that has run."""
        if stamps.made_by(self._layout.output(key.stage, key.name), key):
            return True
        content = self._layout.key(key.stage, key.name).read_bytes()
        return hashlib.md5(content, usedforsecurity=False).hexdigest().encode() in self._lock

    @functools.cached_property
    def _lock(self) -> bytes:
        path = self._layout.root / "dvc.lock"
        return path.read_bytes() if path.is_file() else b""
