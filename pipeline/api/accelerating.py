"""`pipeline.accelerate`: put checked engines inside an application, and judge it as a whole."""

from __future__ import annotations

import io
import json
import math
import os
import re
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML

from pipeline.api import conversion, publishing, step_cache
from pipeline.api.optimizing import Result, optimize
from pipeline.api.request import Request
from pipeline.apps import axes, modules, recording
from pipeline.apps.attaching import Attached, parts_in
from pipeline.apps.judging import Judge
from pipeline.apps.part import SECOND, Part
from pipeline.config.model import ModelSettings
from pipeline.console import say, showing, warn
from pipeline.dependencies.memo import Memo
from pipeline.errors import BadSetting, PipelineError, SettingsError
from pipeline.results import FAILED, PASSED, SKIPPED, UNVERIFIED, Status
from pipeline.runtime import Manifest
from pipeline.user import code
from pipeline.workflow.host import Host

_LEAST_SHARE = 0.005  # of the application's time. It counts for several times that once the other modules have engines
_TIGHTER = 0.25  # of a part's own error, as its tolerance when it is repaired for the whole
_ROUNDS, _LEAST_SPEEDUP = 3, 1
_OF_THE_WHOLE = {"max_error", "compare", "compare_args", "metric", "metric_args", "max_metric_drop"}
_FOR_ONE_MODEL = {"task", "inputs", "outputs", "constants", "state", "weights", "images", "preprocess", "postprocess"}


@dataclass
class Accelerated:
    """What `accelerate` has done to an application."""

    status: Status  # `skipped` if no engine was kept
    error: float | None  # of the result of `run`
    speedup: float | None  # of `run`. None with no GPU
    parts: dict[str, Result]  # by attribute path
    left: dict[str, str]  # why each of these modules stays in PyTorch
    _attached: Attached | None = field(default=None, repr=False)
    _entry: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def calls(self) -> dict[str, dict[str, int]]:
        """How many calls of each part its `engine` has taken since, and how many `pytorch`."""
        return self._attached.calls if self._attached else {}

    def undo(self) -> None:
        """Restore the application, and free the engines."""
        if self._attached:
            self._attached.undo()

    def entry(self, source: str = "models/app.py:build", run: str = "models/app.py:run") -> str:
        """Return the lines of params.yaml with which a project builds these engines."""
        model = {"framework": "torch", "source": source, "run": run, **self._entry["model"]}
        (writer := YAML()).default_flow_style = None
        writer.dump({"models": {"app": model}, "engines": {"app": self._entry["engine"]}}, text := io.StringIO())
        return text.getvalue()


def accelerate(
    app: object,
    run: Callable[[Any], Any],
    *,
    output_dir: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Accelerated:
    """Replace the PyTorch modules that take an application's time with engines, in place.

        done = pipeline.accelerate(pipe, lambda pipe: pipe("a red fox").images, precision="fp16")

    Args:
        app: A module, or any object that holds some. With no GPU, it is left as it is.
        run: Takes the application, makes real calls, and returns their results. It is called many times.
        output_dir: The folder for the engines, from which `attach` loads them. By default they are in the cache.
        verbose: Print each step.
        **settings: Those of `optimize`, such as `precision` and `dims`. `validate` is for the result of `run`.

    Raises:
        pipeline.errors.PipelineError: The settings are wrong, or `run` fails or is not repeatable.
    """
    folder = None if output_dir is None else Path(output_dir).expanduser().absolute()
    with showing() if verbose else nullcontext(), step_cache.graphs_kept():
        if folder:
            _check(folder, app)
        return _Acceleration(app, run, settings).finish(folder)


def _check(folder: Path, app: object) -> None:
    publishing.check(folder)
    for part in parts_in(folder):
        if (path := Manifest.load(part).call["module"]) not in modules.every(app):
            raise SettingsError(
                f"{part} is for the '{path}' of another application. Choose another folder, or remove it."
            )


def _folder_name(path: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", path.replace(SECOND, ".signature-2"))[-80:].strip(".-")


class _Acceleration:
    def __init__(self, app: object, run: recording.Run, settings: dict[str, Any]) -> None:
        self._app, self._run, self._held = app, run, modules.every(app)
        if not self._held:
            raise SettingsError(f"The {type(app).__name__} holds no torch.nn.Module. Pass the object that has them.")
        if any(isinstance(vars(own).get("forward"), modules.Patch) for own in self._held.values()):
            raise SettingsError("The application has engines already. Call `undo()` on those first.")
        for key in sorted(_FOR_ONE_MODEL & settings.keys()):
            raise BadSetting((key,), "this is for one model, and not for an application. Remove it.")
        for key in sorted((settings.get("validate") or {}).keys() - _OF_THE_WHOLE):
            raise BadSetting(("validate", key), f"an application takes only {', '.join(sorted(_OF_THE_WHOLE))}.")
        request = Request.parse(next(iter(self._held.values())), (), settings)
        host = Host(Memo.in_user_cache())
        conversion.refuse_what_cannot_be_built(host.with_repair(host.with_backend(request.engine)), host)
        tolerances, self._dims = request.engine.tolerances, dict(settings.get("dims") or {})
        self._settings = {key: value for key, value in settings.items() if key not in ("validate", "dims")}
        self._usual = {"max_error": tolerances.limit()} if tolerances.max_error and not tolerances.functions() else {}
        functions = {key: request.functions.get(key) or code.load(text) for key, text in tolerances.functions().items()}
        self._judge = Judge(self._result(), tolerances.with_defaults(request.engine.precision), functions)
        if (noise := self._judge(self._result())) > self._judge.limit:
            problem = (
                f"two calls with the same seeds give results with an error of {noise:.3g}, so no engine could pass."
            )
            raise BadSetting(
                ("run",), f"{problem} Seed its own generators in it, and return no times or other such data."
            )
        self._has_gpu = host.gpu is not None
        self._models: dict[str, tuple[Part, dict[str, Any]]] = {}  # each with its own settings
        self._parts: dict[str, Result] = {}  # by path, with `SECOND` after it for a module's second engine
        self._left: dict[str, str] = {}
        self._split: set[str] = set()  # the modules in whose place those inside them are tried

    def _result(self) -> Any:
        return recording.timed(self._app, self._run)[0]

    def _leave(self, path: str, reason: str) -> None:
        for name in (path, path + SECOND):
            self._parts.pop(name, None)
        self._left[path] = reason
        say(f"{path} stays in PyTorch: {reason}")

    def _build(self, path: str, tolerance: Mapping[str, float]) -> str | None:
        """Return why there is no engine, if there is none."""
        part, own = self._models[path]
        settings = {**self._settings, **own, "validate": dict(tolerance)}
        try:
            with torch.inference_mode(False):  # the caller may be in it
                result = optimize(part, part.samples, **settings)
        except PipelineError as error:
            return f"it cannot be converted. {error}"
        if result.status == FAILED:
            return f"its engine has failed. {result.reason}"
        self._parts[path], own["validate"] = result, dict(tolerance)
        return None

    def _first_build(self, path: str, found: recording.Recorded, rank: int) -> str | None:
        name, calls = path + SECOND if rank else path, found.calls[rank]
        dims = {axis: self._dims[axis] for axis in sorted(axes.of(calls, self._dims)[1].keys() & self._dims.keys())}
        own = {"module": name, "except_inside": sorted(found.callers), "dims": dims}
        self._models[name] = Part.of(path, self._held[path], calls), {key: value for key, value in own.items() if value}
        return self._build(name, self._usual)

    def _convert(self) -> None:
        """Take the outermost modules. In the place of one that can be no engine, take those that it calls."""
        is_new = True
        while is_new:
            is_new, candidates = False, {p: m for p, m in self._held.items() if p not in self._split}
            for path, found in recording.record(self._app, self._run, candidates).items():
                if path in self._parts or path in self._left:
                    continue
                if (share := found.share) < _LEAST_SHARE:
                    self._leave(path, f"it takes only {share:.1%} of the time.")
                    continue
                fault = f"{found.fault}."
                if found.calls:
                    say(f"{path} takes {share:.0%} of the time, and is converted.")
                    fault = self._first_build(path, found, rank=0) or ""
                if fault:
                    self._leave(path, fault)
                    self._split.add(path)
                    is_new = True
                elif found.calls[1:] and found.shares[1] >= _LEAST_SHARE:
                    say(f"{path} takes {found.shares[1]:.0%} of the time in calls of a second signature.")
                    if failure := self._first_build(path, found, rank=1):
                        self._leave(path + SECOND, failure)
        for name in sorted(set(self._dims).difference(*(own.get("dims", ()) for _, own in self._models.values()))):
            warn(
                f"dims.{name}: no part has such an axis. Each is `batch`, `sequence`, or an input's name and a number."
            )

    @contextmanager
    def _on_trial(self) -> Iterator[Attached]:
        folders = [own.folder for own in self._parts.values()]
        with Attached(self._app, folders, None if self._has_gpu else "cpu") as attached:
            for own in attached.replacements.values():
                own.is_trial = True
            yield attached

    def _keep_the_faster(self) -> None:
        with self._on_trial() as attached:
            for path in (name for name in list(self._parts) if name in self._parts):  # a second goes with its first
                own = attached.engines[self._parts[path].folder]
                self._error(attached, [path])
                times: dict[bool, list[float]] = {False: [], True: []}
                for is_on in (False, True) * _ROUNDS * self._has_gpu:
                    self._error(attached, [path] * is_on)
                    times[is_on].append(own.seconds)
                before, after = (statistics.median(times[is_on] or [1]) for is_on in (False, True))
                if not own.count:
                    self._leave(path, "its engine has taken none of its calls.")
                elif before < after * _LEAST_SPEEDUP:
                    self._leave(path, f"its engine takes {after / before:.2f} times as long as PyTorch.")

    def _meet_the_tolerance(self) -> float:
        """Repair the part that alone does the most harm, or else give it back, until the whole is right."""
        repaired, limit = set[str](), self._judge.limit
        while self._parts:
            with self._on_trial() as attached:
                if (error := self._error(attached, self._parts)) <= limit:
                    return error
                where = self._judge.worst and f", at {self._judge.worst}. If that is harmless, give `validate.compare`"
                alone = {path: self._error(attached, [path]) for path in self._parts}
            worst = max(alone, key=lambda path: (alone[path], self._parts[path].error or 0))
            tighter = {"max_error": float(f"{_TIGHTER * (self._parts[worst].error or 0):.2g}")}
            say(f"The application has error {error:.3g}, above {limit:g}, mostly from {worst}.")
            if worst in repaired or not tighter["max_error"] or self._build(worst, tighter):
                problem = f"with its engine the application has error {error:.3g}, above {limit:g}"
                self._leave(worst, f"{problem}{where or ''}.")
            repaired.add(worst)
        return 0.0

    def _error(self, attached: Attached, paths: Collection[str]) -> float:
        """Run the application with only some of its engines."""
        chosen = {self._parts[path].folder for path in paths}
        for folder, own in attached.engines.items():
            own.is_on, own.seconds = folder in chosen, 0
        try:
            result = self._result()
        except PipelineError:  # it cannot go on from what an engine has given it
            self._judge.worst = None
            return math.inf
        return self._judge(result)

    def _speedup(self) -> float:
        def seconds() -> float:
            times = [recording.timed(self._app, self._run)[1] for _ in range(_ROUNDS + 1)]
            return statistics.median(times[1:])

        before = seconds()
        with Attached(self._app, [own.folder for own in self._parts.values()], None):
            return before / seconds()

    def finish(self, folder: Path | None) -> Accelerated:
        self._convert()
        self._keep_the_faster()
        error = self._meet_the_tolerance()
        if (speedup := self._speedup() if self._has_gpu and self._parts else None) and speedup < _LEAST_SPEEDUP:
            for path in self._modules():
                self._leave(path, f"with its engines the application has only {speedup:.2f} of its speed.")
        parts = self._published(folder) if folder else self._parts
        if not parts:
            warn(
                "No module of the application has an engine. "
                + " ".join(f"{p}: {why}" for p, why in list(self._left.items())[:3])
            )
            return Accelerated(SKIPPED, None, None, {}, self._left, None, self._entry())
        attached = Attached(self._app, [own.folder for own in parts.values()], None) if self._has_gpu else None
        status, firsts = PASSED if attached else UNVERIFIED, {path: parts[path] for path in self._modules()}
        return Accelerated(status, error, speedup, firsts, self._left, attached, self._entry())

    def _modules(self) -> list[str]:
        return [path for path in self._parts if path in self._held]

    def _published(self, folder: Path) -> dict[str, Result]:
        """An earlier engine that is no part now would be attached unchecked, so it is removed."""
        parts = {path: replace(own, folder=folder / _folder_name(path)) for path, own in self._parts.items()}
        for own in parts.values():
            publishing.check(own.folder)
        for earlier in set(parts_in(folder)) - {own.folder for own in parts.values()}:
            publishing.remove(earlier)
        for path, own in parts.items():
            publishing.publish(self._parts[path].folder, own.folder, f"{folder.name}/{own.folder.name}")
        return parts

    def _entry(self) -> dict[str, Any]:
        own = {_folder_name(path): dict(self._models[path][1]) for path in self._parts}
        limits = [limit for settings in own.values() for limit in settings.pop("validate").values()]
        of_model = {key: value for key, value in self._settings.items() if key in ModelSettings.model_fields}
        engine = {"model": "app", **{key: value for key, value in self._settings.items() if key not in of_model}}
        engine |= {"validate": {"max_error": min(limits)}} if limits else {}
        return json.loads(json.dumps({"model": {**of_model, "parts": own}, "engine": engine}, default=str))  # type: ignore[no-any-return]
