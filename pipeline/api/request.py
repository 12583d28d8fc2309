"""Turn a model, its samples and keywords into the checked settings of one engine."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline import sources, tasks
from pipeline.config import legacy, locations, problems
from pipeline.config.engine import EngineSettings
from pipeline.config.model import ModelSettings
from pipeline.config.task_kinds import PARTS
from pipeline.data import folders
from pipeline.errors import BadSetting, SettingsError, require, suggest
from pipeline.user import code
from pipeline.workflow import rules
from pipeline.workflow.workspace import RawSamples

NAME = "model"  # of the model and of the engine, so that another `output_dir` changes no key
# The keys of params.yaml that mean something only in a project, or that the first two arguments stand for.
_NOT_KEYWORDS = {"source", "data", "run", "model", "deploy", "parts", "target", "optional"}
_MODEL_KEYS = ModelSettings.model_fields.keys() - _NOT_KEYWORDS
_ENGINE_KEYS = (
    {field.alias or name for name, field in EngineSettings.model_fields.items()} - _NOT_KEYWORDS - _MODEL_KEYS
)


@dataclass(frozen=True)
class Request:
    """The settings name files and functions. What the caller passed as an object stands beside them."""

    model: ModelSettings
    engine: EngineSettings
    model_object: object | None = None
    samples: object | None = None
    functions: Mapping[str, Callable[..., object]] = field(default_factory=dict)  # `compare` and `metric`

    @classmethod
    def parse(
        cls,
        model: object,
        samples: object,
        keywords: Mapping[str, Any],
        is_quantized: bool = False,
    ) -> Request:
        """`is_quantized` says that the model has Q/DQ nodes which TensorRT takes, and so needs no calibration."""
        for key in sorted(keywords.keys() - _MODEL_KEYS - _ENGINE_KEYS):
            if key in _NOT_KEYWORDS:
                raise BadSetting((key,), "this is for params.yaml only. The model and its samples are the arguments.")
            raise BadSetting((key,), f"unknown keyword. {suggest(key, sorted(_MODEL_KEYS | _ENGINE_KEYS))}")
        given = {key: _plain(value) for key, value in keywords.items() if value is not None}
        tolerances = given["validate"] if isinstance(given.get("validate"), dict) else {}
        functions = {key: tolerances[key] for key in ("compare", "metric") if callable(tolerances.get(key))}
        tolerances |= {key: f"validate:{key}" for key in functions}  # what messages call them
        of_model = {key: value for key, value in given.items() if key in _MODEL_KEYS}
        of_engine = {key: value for key, value in given.items() if key in _ENGINE_KEYS}

        model, samples = (
            _plain(model) if isinstance(model, os.PathLike) else model,
            _plain(samples) if isinstance(samples, os.PathLike) else samples,
        )
        if isinstance(model, str):
            of_model = {**of_address(model, of_model), **of_model, "source": model}
        else:
            of_model = {"framework": _framework_of(model), **of_model, "source": type(model).__name__}
        if samples is not None:
            of_model["data"] = samples if isinstance(samples, str) else rules.IN_MEMORY
        if isinstance(model, str) and isinstance(samples, str | RawSamples) and "task" not in of_model:
            of_model |= _task_of(
                problems.parse(ModelSettings, {**of_model, "data": str(getattr(samples, "folder", samples))})
            )
        request = cls(
            problems.parse(ModelSettings, of_model),
            problems.parse(EngineSettings, {**of_engine, "model": NAME}),
            None if isinstance(model, str) else model,
            None if isinstance(samples, str) else samples,
            functions,
        )
        request._check(set(of_engine), is_quantized)
        return request

    @property
    def in_memory(self) -> set[str]:
        """The settings that only stand for an object."""
        objects = {"source": self.model_object, "data": self.samples}
        return {key for key, given in objects.items() if given is not None} | self.functions.keys()

    def parts(self) -> list[Request]:
        """Return one for each engine of a task that has several, unless `part` has chosen one."""
        names = () if self.model.part else PARTS.get(self.model.task or "", ())
        return [replace(self, model=self.model.model_copy(update={"part": name})) for name in names]

    def check_files(self) -> None:
        model, source = self.model, sources.named(self.model.framework)
        for key in ("source", "weights", "labels", "data"):
            text = getattr(model, key)
            is_a_path = (
                text and key not in self.in_memory and not (locations.function(text) or locations.hub_model(text))
            )
            if is_a_path and not all(file.exists() for file in source.companions(Path(text), key)):
                raise BadSetting((key,), f"{text} does not exist.")
        if self.model_object is not None and model.task:
            raise BadSetting(("task",), "this needs the model's hub address or its file, and not the model itself.")
        rules.check_files(model, Path(), read_data="data" not in self.in_memory)

    def _check(self, stated: set[str], is_quantized: bool) -> None:
        if self.model_object is not None and self.model.args:
            raise BadSetting(("args",), "the model is built already, and takes no arguments. Remove them.")
        if isinstance(self.samples, RawSamples):
            if not (locations.is_pretrained(self.model.source) or self.model.images):
                advice = "Only a hub model prepares those itself. Pass arrays, or for image files add `images`."
                raise BadSetting(("data",), f"the samples are texts or files. {advice}")
        elif self.samples is not None and self.model.images:
            raise BadSetting(("images",), "this is for a folder of images. Pass that folder as the samples.")
        for part in self.parts() or [self]:
            rules.check_model(part.model)
        rules.check_engine(self.engine, self.model, is_quantized)
        rules.check_path_is_stated(self.engine, stated)


def _plain(value: Any) -> Any:
    """Copy a keyword's value, with paths as text, as params.yaml would have it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _framework_of(model: object) -> str:
    for source in sources.every():
        if source.owns_object(model):
            return source.name
    raise SettingsError(
        f"The model is a {type(model).__name__}. Pass a torch.nn.Module, a Keras model, an onnx.ModelProto, "
        "the path of a model file, or a hub address such as 'hf://owner/name'."
    )


def _task_of(model: ModelSettings) -> dict[str, str | None]:
    """A hub model that is given text, images or audio is taken for its usual task."""
    if not (locations.is_pretrained(model.source) and folders.for_a_processor(model)):
        return {}
    pretrained = tasks.named(None)
    return {"task": pretrained.pick_task(pretrained.Pretrained.of(model), model)}


def of_address(address: str, given: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that follow from a path, a function's name or a hub address."""
    found, hub = {}, locations.hub_model(address)
    path = Path(hub.file or "" if hub else address)
    if not hub and not locations.function(address) and "://" not in address:
        if not path.exists():
            raise SettingsError(f"{address} does not exist.")
        if advice := legacy.migration(path):
            raise SettingsError(f"{address}: {advice}")
    whole_repository = hub and not hub.file
    for source in reversed(sources.every()):
        if source.hub_library if whole_repository else source.owns_file(path):
            found["framework"] = source.name
    if hub and "revision" not in given:  # it is recorded in the manifest
        with code.blaming(f"Looking up {hub.repo} on the hub", "Check the name and the network, or pass `revision`."):
            snapshot = require("huggingface_hub", extra="hub").snapshot_download(hub.repo, allow_patterns="config.json")
        found["revision"] = Path(snapshot).name  # with no network, that of the hub's cache
    return found
