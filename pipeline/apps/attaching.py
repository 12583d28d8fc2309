"""`pipeline.attach`: let engines take the calls of an application's modules, and leave all others to PyTorch."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from pipeline.apps import calls, changes, fingerprint, modules, recording, warming
from pipeline.apps.calls import Unsupported
from pipeline.console import warn
from pipeline.errors import BadSetting, EngineError, InputError
from pipeline.files import read_json_object
from pipeline.runtime import Engine
from pipeline.runtime.engine import Where
from pipeline.runtime.manifest import FILE_NAME, Manifest, Shape
from pipeline.runtime.signature import Signature

ENGINE, PYTORCH = "engine", "pytorch"
_MOST_PLANS = 4096


class _Plan(NamedTuple):
    """How a call of some shapes is padded to a tuned size, and its outputs are cut back."""

    gaps: dict[str, list[int]]
    cuts: dict[str, tuple[slice, ...]]


class Replacement(modules.Patch):
    def __init__(self, module: torch.nn.Module, engine: Engine) -> None:
        super().__init__(module)
        self.engine, call = engine, engine.manifest.call
        forms = calls.from_json([call[key] for key in ("result", *recording.Pattern._fields)])
        self._result, *pattern = calls.as_imported(forms, module)
        self.path, self._pattern = str(call["module"]), recording.Pattern(*pattern)
        self._signature, self._device = Signature(engine.manifest), modules.device_of(module)
        self._dtypes = {tensor.name: calls.dtype_named(tensor.dtype) for tensor in engine.manifest.inputs}
        self._on = torch.device("cuda", engine.device.index) if engine.device else torch.device("cpu")
        self._plans = functools.lru_cache(_MOST_PLANS)(self._plan_for)
        self.counts, self._told = {ENGINE: 0, PYTORCH: 0}, set[str]()
        self.watch: changes.Watch  # set once all modules have their replacements
        self._had_other_layers = self._is_stale = False
        self.is_on, self.is_trial, self.seconds = True, False, 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed:  # other code has kept it
            return self.original(*args, **kwargs)
        if not self.is_trial:
            return self._call(args, kwargs)
        start = modules.clock()
        result = self._call(args, kwargs) if self.is_on else self.original(*args, **kwargs)
        self.seconds += modules.clock() - start
        return result

    def _call(self, args: Any, kwargs: Any) -> Any:
        try:
            result = self._by_the_engine(args, kwargs)
        except (Unsupported, InputError) as error:
            kind, why = "shape" if isinstance(error, InputError) else str(error), str(error).rstrip(".")
        else:
            self.counts[ENGINE] += 1
            return result
        self.counts[PYTORCH] += 1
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
        made_from = self.engine.manifest.call["made_from"]
        return not (fingerprint.differences(made_from, self.module) or changes.foreign_hook(self.module))

    def notice(self, parent: torch.nn.Module, *_: object) -> None:
        """A LoRA may be loaded, merged through `.data` and unloaded between two calls. Only its layers tell of that."""
        self._had_other_layers |= id(parent) in self.watch.layers

    def _by_the_engine(self, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise Unsupported("it is being traced")
        pattern, given = recording.pattern(args, kwargs)
        if change := self.watch.change():
            raise Unsupported(change)
        if self._had_other_layers:
            self._had_other_layers, self._is_stale = False, not self._is_as_built()
        if self._is_stale:
            raise Unsupported(changes.WEIGHTS_CHANGED)
        if recording.needs_gradients(self.watch.weights, given.tensors):
            raise Unsupported("it needs gradients")
        if pattern != self._pattern:
            raise Unsupported(
                "its constants, its dtypes or the layout of its arguments are not those that were recorded"
            )
        outputs = self._outputs(dict(zip(self.engine.manifest.call["inputs"], given.tensors, strict=True)))
        return calls.Assembly(outputs, self._device or given.tensors[0].device, given).result(self._result)

    def _plan_for(self, shapes: tuple[Shape, ...]) -> _Plan:
        self._signature.check_shapes(shapes)
        manifest, padding = self.engine.manifest, self.engine.padding
        if not padding or self._signature.shape_inputs:
            return _Plan({}, {})
        feed = {tensor.name: tensor.zeros(shape) for tensor, shape in zip(manifest.inputs, shapes, strict=True)}
        lengths = padding.lengths(feed)
        gaps = {
            name: [n for size, own in zip(shape[::-1], feed[name].shape[::-1], strict=True) for n in (0, size - own)]
            for name, shape in padding.shapes(feed, lengths).items()
        }
        return _Plan(gaps, padding.cuts(lengths))

    def _outputs(self, given: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        engine, plan = self.engine, self._plans(tuple([tuple(given[name].shape) for name in self._dtypes]))
        feed: dict[str, Any] = {name: given[name].detach().to(self._on, dtype) for name, dtype in self._dtypes.items()}
        feed |= {name: torch.nn.functional.pad(feed[name], gaps) for name, gaps in plan.gaps.items()}
        for name in self._signature.shape_inputs if engine.device else feed:
            feed[name] = feed[name].cpu().numpy()
        found = {name: torch.as_tensor(array) for name, array in engine(feed).items()}
        found |= {name: found[name][part].contiguous() for name, part in plan.cuts.items()}
        return [found[own.name] for own in engine.manifest.outputs]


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
        held, self.replacements = modules.every(app), dict[str, Replacement]()
        with contextlib.ExitStack() as opened:
            for folder in folders:
                module = _module_for(Manifest.load(folder).call, held, folder)
                own = modules.device_of(module)
                where = device if device is not None else (own and own.index) or 0
                engine = opened.enter_context(warming.load(folder, where, **options))
                opened.callback((replacement := Replacement(module, engine)).remove)
                for name in ("to", "train"):
                    opened.callback(_Shortcut(replacement, name).remove)
                self.replacements[replacement.path] = replacement
            for replacement in self.replacements.values():
                replacement.watch = changes.Watch(replacement.module)
                opened.enter_context(register_module_module_registration_hook(replacement.notice))
            self._opened = opened.pop_all()

    @property
    def calls(self) -> dict[str, dict[str, int]]:
        """How many calls of each module its `engine` has taken, and how many `pytorch`."""
        return {path: dict(own.counts) for path, own in self.replacements.items()}

    def undo(self) -> None:
        """Give every module its own `forward` again, and free the engines."""
        self._opened.close()

    def __enter__(self) -> Attached:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _module_for(call: dict[str, Any], held: dict[str, torch.nn.Module], folder: Path) -> torch.nn.Module:
    try:
        module = modules.at(held, path := call["module"])
    except BadSetting as error:
        raise EngineError(f"{folder} is for another application: {error.problem}") from None
    if isinstance(vars(module).get("forward"), modules.Patch):
        raise EngineError(f"'{path}' has an engine already. Call `undo()` on that first.")
    if other := fingerprint.differences(call["made_from"], module):
        raise EngineError(
            f"{folder} was built from a '{path}' with other {' and '.join(other[:3])}. Load the application as it was "
            "then, in the same dtype, and call it once if that sets attributes. Or build its engines again."
        )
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
