"""Find the user's files and the libraries that a model or a comparison reads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pipeline import paths, sources
from pipeline.config import locations
from pipeline.config.build import BuildSettings
from pipeline.config.model import ModelSettings
from pipeline.config.tolerances import Tolerances
from pipeline.dependencies import imports
from pipeline.dependencies.libraries import Libraries
from pipeline.dependencies.memo import Memo
from pipeline.errors import BadSetting, PipelineError, suggest
from pipeline.files import visible_files
from pipeline.user import modules

Setting = tuple[str, ...]


@dataclass
class Dependencies:
    """Paths relative to the project, each with the setting that leads to it."""

    paths: dict[str, Setting] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)


class Finder:
    def __init__(self, memo: Memo, installed: Libraries) -> None:
        self._root, self._memo, self._installed = memo.root, memo, installed

    def of_model(self, model: ModelSettings, in_memory: Collection[str] = ()) -> Dependencies:
        """`in_memory` has the settings that only stand for an object."""
        named: list[tuple[Setting, str | None]] = [
            (("source",), None if locations.hub_model(model.source) else model.source),
            (("data",), model.data),
            (("labels",), model.labels),
            (("weights",), model.weights),
            *((("deps",), path) for path in model.deps),
            *((("custom_objects",), text) for text in model.custom_objects),
            *((("args",), text) for text in _texts(model.args) if self._names_file(text)),
        ]
        given = [(setting, text) for setting, text in named if text and setting[0] not in in_memory]
        return self._of_settings(given, model.framework)

    def of_tolerances(self, tolerances: Tolerances, in_memory: Collection[str] = ()) -> Dependencies:
        named: list[tuple[Setting, str]] = [(("validate", "deps"), path) for path in tolerances.deps]
        for key, given in {"compare_args": tolerances.compare_args, "metric_args": tolerances.metric_args}.items():
            named += [(("validate", key), text) for text in _texts(given) if self._names_file(text)]
        functions: list[tuple[Setting, str]] = [(("validate", k), text) for k, text in tolerances.functions().items()]
        functions = [(setting, text) for setting, text in functions if setting[1] not in in_memory]
        return self._of_settings([*functions, *named] if functions else [])

    def of_build(self, settings: BuildSettings) -> Dependencies:
        named: list[tuple[Setting, str]] = [(("plugins",), path) for path in settings.plugins]
        named += [((key,), text) for key, text in paths.named(settings.path).functions(settings).items()]
        return self._of_settings(named)

    def _of_settings(self, named: list[tuple[Setting, str]], framework: str | None = None) -> Dependencies:
        """List what the settings name, whether or not it exists: a stage of the user's may be about to write it."""
        needs = Dependencies()
        functions = {text: found for _, text in named if (found := locations.function(text))}
        code = imports.UserCode(self._memo, self._installed, modules.search_path(self._root, list(functions.values())))
        for setting, text in named:
            function = functions.get(text)
            if function and not function.in_file:
                code.add_module(function.module)
            else:
                path = Path(os.path.normpath(self._root / (function.module if function else text)))
                for file in self._with_companions(path, setting, framework):
                    needs.paths.setdefault(self._relative(file), setting)
                scripts = visible_files(path) if path.is_dir() and setting[-1] == "deps" else [path]
                for file in scripts:
                    if file.suffix == ".py" and file.is_file():
                        code.add_file(file)
                if function and path.is_file():
                    self._check_defined(function, path, setting)
            for file in sorted(code.files):
                for path in (file, *self._spelled_in(file)):
                    needs.paths.setdefault(self._relative(path), setting)
        needs.libraries = code.libraries
        return needs

    def digests(self, needs: Dependencies) -> dict[str, str]:
        for path, setting in needs.paths.items():
            file = self._root / path
            if not file.exists():
                beside = [entry.name for entry in file.parent.iterdir()] if file.parent.is_dir() else []
                hint = suggest(file.name, beside) if len(beside) <= 1000 else ""
                hint = f"{hint} " if hint.startswith("Did") else ""
                raise BadSetting(
                    setting,
                    f"{path} does not exist. {hint}Paths are relative to this file; `dvc pull` fetches tracked ones.",
                )
        return {path: self._memo.digest(self._root / path, as_code=True) for path in sorted(needs.paths)}

    def _relative(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._root)).as_posix()

    def _names_file(self, text: str) -> bool:
        """Whether an argument is the path of a file or folder, other than one that holds our own outputs."""
        path = Path(os.path.normpath(self._root / text))
        exists = os.path.exists(path)  # noqa: PTH110 (this one never raises on odd text)
        return exists and not any((self._root / own).is_relative_to(path) for own in ("artifacts", "stages", "reports"))

    def _spelled_in(self, file: Path) -> list[Path]:
        names = imports.outline(file, self._memo)["weights"] if file.suffix == ".py" else []
        places = (folder / name for name in names for folder in (self._root, file.parent))
        return list(filter(os.path.isfile, places))

    def _check_defined(self, function: locations.Function, file: Path, setting: Setting) -> None:
        names = imports.outline(file, self._memo)["names"]
        name = function.name.partition(".")[0]
        if name not in names and not {"*", "__getattr__"} & set(names):
            raise BadSetting(setting, f"{function.module} has no '{name}'. {suggest(name, names)}")

    def _with_companions(self, path: Path, setting: Setting, framework: str | None) -> list[Path]:
        """Add the files that belong to a model file."""
        if setting[-1] in ("deps", "args", "compare_args", "metric_args"):
            return [path, *external_files(path, self._memo)]
        if not framework:
            return [path]
        source, named = sources.named(framework), []
        if setting == ("source",) and path.suffix != ".py" and path.is_file():
            try:
                named = self._memo.of_file(f"{framework} external", path, source.external_files)
            except PipelineError as error:
                raise BadSetting(setting, str(error)) from None
        return [*source.companions(path, setting[0]), *(path.parent / name for name in named)]


def _texts(value: object) -> Iterator[str]:
    """Yield the texts in arguments, apart from those like `cache_dir`: that folder changes by itself."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if "cache" not in key.lower()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)


def external_files(path: Path, memo: Memo) -> list[Path]:
    """Return the files that hold the weights of a model file, whichever framework's it is."""
    owners = [source for source in sources.every() if path.suffix in source.suffixes and path.is_file()]
    with contextlib.suppress(PipelineError):  # it need not be a model at all
        return [
            path.parent / name for s in owners for name in memo.of_file(f"{s.name} external", path, s.external_files)
        ]
    return []
