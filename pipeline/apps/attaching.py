"""`pipeline.attach`: let engines take the calls of an application's modules, and leave all others to PyTorch."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from pipeline.apps import calls, changes, fingerprint, modules, recording, warming
from pipeline.apps.calls import Unsupported
from pipeline.apps.module_engine import ModuleEngine
from pipeline.console import warn
from pipeline.errors import BadSetting, EngineError, InputError
from pipeline.files import read_json_object
from pipeline.runtime.engine import Where
from pipeline.runtime.manifest import FILE_NAME, Manifest


class Replacement(modules.Patch):
    """Gives each call of a module to the engine for its signature, or to PyTorch."""

    def __init__(self, module: torch.nn.Module, path: str, engines: list[ModuleEngine]) -> None:
        super().__init__(module)
        self.path, self.engines = path, engines
        self._in_pytorch, self._told = 0, set[str]()
        self.watch: changes.Watch  # set once all modules have their replacements
        self._had_other_layers = self._is_stale = self.is_trial = False
        self._change: str | None = None  # that the last call has found

    @property
    def counts(self) -> dict[str, int]:
        return {"engine": sum(own.count for own in self.engines), "pytorch": self._in_pytorch}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed:  # other code has kept it
            return self.original(*args, **kwargs)
        return self._timed(args, kwargs) if self.is_trial else self._call(args, kwargs)

    def _timed(self, args: Any, kwargs: Any) -> Any:
        """Add the call's time to the engine for its signature, whether that is on or off."""
        try:
            own = self._engine_for(recording.pattern(args, kwargs)[0])
        except Unsupported:
            return self._call(args, kwargs)
        start = modules.clock()
        result = self._call(args, kwargs) if own.is_on else self.original(*args, **kwargs)
        own.seconds += modules.clock() - start
        return result

    def _call(self, args: Any, kwargs: Any) -> Any:
        try:
            return self._by_the_engine(args, kwargs)
        except (Unsupported, InputError) as error:
            kind, why = "shape" if isinstance(error, InputError) else str(error), str(error).rstrip(".")
        self._in_pytorch += 1
        if kind not in self._told and not self.is_trial:
            self._told.add(kind)
            warn(f"A call of '{self.path}' runs in PyTorch: {why}. More such calls are only counted.")
        return self._by_pytorch(args, kwargs)

    def _by_pytorch(self, args: Any, kwargs: Any) -> Any:
        """The module may fill a cache of its own, which is no change."""
        if torch.compiler.is_compiling() or self.watch.change():
            return self.original(*args, **kwargs)
        result = self.original(*args, **kwargs)
        if self.watch.change() and self._is_as_built():
            self.watch = changes.Watch(self.module)
        return result

    def _is_as_built(self) -> bool:
        made_from, now = self.engines[0].engine.manifest.call["made_from"], fingerprint.of(self.module)
        return not (fingerprint.differences(made_from, now) or changes.foreign_hook(self.module))

    def notice(self, parent: torch.nn.Module, *_: object) -> None:
        """A LoRA may be loaded, merged through `.data` and unloaded between two calls. Only its layers tell of that."""
        self._had_other_layers |= id(parent) in self.watch.layers

    def _by_the_engine(self, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise Unsupported("it is being traced")
        pattern, given = recording.pattern(args, kwargs)
        if self._change or self._had_other_layers:
            self._refuse_if_changed()
        if self._had_other_layers:
            self._had_other_layers, self._is_stale = False, not self._is_as_built()
        try:
            if self._is_stale:
                raise Unsupported(changes.WEIGHTS_CHANGED)
            if recording.needs_gradients(self.watch.weights, given.tensors):
                raise Unsupported("it needs gradients")
            outputs = (engine := self._engine_for(pattern)).start(given)
        except Exception:
            self._refuse_if_changed()  # a change may be the cause
            raise
        self._refuse_if_changed()  # this takes milliseconds on a large module, so the GPU computes meanwhile
        return engine.result(outputs, given)

    def _refuse_if_changed(self) -> None:
        self._change = change = self.watch.change()
        if change:
            raise Unsupported(change)

    def _engine_for(self, pattern: recording.Pattern) -> ModuleEngine:
        for own in self.engines:
            if own.pattern == pattern:
                return own
        raise Unsupported("its constants, its dtypes or the layout of its arguments are not those that were recorded")


class _Shortcut(modules.Patch):
    """Skips a call that has changed nothing before. `to` and `eval` walk all layers, perhaps for each request."""

    def __init__(self, replacement: Replacement, name: str) -> None:
        super().__init__(replacement.module, name)
        self._replacement, self._idle = replacement, set[object]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed or kwargs or not all(isinstance(own, bool | str | torch.device) for own in args):
            return self.original(*args, **kwargs)
        gpu = torch.cuda.is_initialized() and torch.cuda.current_device()  # type: ignore[no-untyped-call]
        call = args, gpu  # "cuda" stands for the current GPU
        if call in self._idle and not self._replacement.watch.change():
            return self.module
        result = self.original(*args)
        if result is self.module and not self._replacement.watch.change():
            self._idle.add(call)
        return result


class Attached:
    """The engines inside an application. Create it with `pipeline.attach`."""

    def __init__(self, app: object, folders: Iterable[Path], device: Where | None, **options: Any) -> None:
        held, self.replacements, self.engines = modules.every(app), dict[str, Replacement](), dict[Path, ModuleEngine]()
        by_module = defaultdict[str, dict[Path, Mapping[str, Any]]](dict)
        for folder in folders:
            call = Manifest.load(folder).call
            by_module[call["module"]][folder] = call
        with contextlib.ExitStack() as opened:
            for path, of_module in by_module.items():
                own = modules.device_of(module := _module_for(path, held, of_module))
                where = device if device is not None else (own and own.index) or 0
                for folder in of_module:
                    engine = opened.enter_context(warming.load(folder, where, **options))
                    self.engines[folder] = ModuleEngine(module, engine)
                replacement = Replacement(module, path, [self.engines[folder] for folder in of_module])
                opened.callback(replacement.remove)
                for name in ("to", "train"):
                    opened.callback(_Shortcut(replacement, name).remove)
                self.replacements[path] = replacement
            for replacement in self.replacements.values():
                replacement.watch = changes.Watch(replacement.module)
                opened.enter_context(register_module_module_registration_hook(replacement.notice))
            self._opened = opened.pop_all()

    @property
    def calls(self) -> dict[str, dict[str, int]]:
        """How many calls of each module its `engine` has taken, and how many `pytorch`."""
        return {path: own.counts for path, own in self.replacements.items()}

    def undo(self) -> None:
        """Give every module its own `forward` again, and free the engines."""
        self._opened.close()

    def __enter__(self) -> Attached:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _module_for(
    path: str, held: dict[str, torch.nn.Module], folders: Mapping[Path, Mapping[str, Any]]
) -> torch.nn.Module:
    """`folders` has the `call` of each engine's manifest."""
    try:
        module = modules.at(held, path)
    except BadSetting as error:
        raise EngineError(f"{next(iter(folders))} is for another application: {error.problem}") from None
    if isinstance(vars(module).get("forward"), modules.Patch):
        raise EngineError(f"'{path}' has an engine already. Call `undo()` on that first.")
    now, taken = fingerprint.of(module), dict[recording.Pattern, Path]()
    for folder, call in folders.items():
        if other := fingerprint.differences(call["made_from"], now):
            raise EngineError(
                f"{folder} was built from a '{path}' with other {' and '.join(other[:3])}. Load the application as it "
                "was then, in the same dtype, and call it once if that sets attributes. Or build its engines again."
            )
        pattern = recording.Pattern(*calls.from_json([call[key] for key in recording.Pattern._fields]))
        if (twin := taken.setdefault(pattern, folder)) != folder:
            raise EngineError(f"{twin} and {folder} are for the same calls of '{path}'. Remove one.")
    if layer := changes.foreign_hook(module):
        raise EngineError(f"'{path}' has a hook on '{layer}', which an engine would not call. Remove it.")
    return module


def parts_in(folder: Path) -> list[Path]:
    """Return the folders of an application's engines."""
    found = [file.parent for file in (folder / FILE_NAME, *sorted(folder.glob(f"*/{FILE_NAME}")))]
    return [own for own in found if read_json_object(own / FILE_NAME).get("call")]


def attach(app: object, path: str | os.PathLike[str], device: Where | None = None, **options: Any) -> Attached:
    """Put the engines that `accelerate` or a project has built into an application.

    Args:
        app: The same application, with the same weights and code. Otherwise this raises an `EngineError`.
        path: The `output_dir` of `accelerate`, or an engine's folder in artifacts/validate.
        device: A GPU's number, or "cpu" to run the graphs in the engines' place. By default, each module's own GPU.
        **options: Those of `Engine.load`.
    """
    if not (folders := parts_in(Path(path).expanduser())):
        raise EngineError(f"{path} holds no engines of an application. `pipeline.accelerate` builds them.")
    return Attached(app, folders, device, **options)
