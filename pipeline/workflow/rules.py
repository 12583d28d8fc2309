"""The rules that span several settings, on any machine. A source or a path adds its own."""

from __future__ import annotations

from pathlib import Path

from pydantic import ValidationError

from pipeline import paths, sources
from pipeline.config import locations
from pipeline.config.dims import Dim
from pipeline.config.engine import EngineSettings
from pipeline.config.model import ModelSettings
from pipeline.config.precision import QUANTIZED
from pipeline.config.task_kinds import GENERATING, NEED_TRANSFORMERS, PARTS
from pipeline.data import folders
from pipeline.errors import BadSetting

IN_MEMORY = "`samples`"  # the `data` of a Python caller


def check_model(model: ModelSettings) -> None:
    source = sources.named(model.framework)
    for key in sorted(model.model_fields_set):
        if key not in source.own_settings and (owners := [s.name for s in sources.every() if key in s.own_settings]):
            raise BadSetting((key,), f"this is for {' and '.join(owners)} models only. Remove it.")
    source.check(model)
    _check_hub(model)
    _check_task(model)
    _check_application(model)
    if model.labels and not model.images:
        raise BadSetting(
            ("labels",), "these are the boxes in a folder of images. Set `data` to that, and add `images`."
        )
    if model.args and not (locations.function(model.source) or locations.hub_model(model.source) or model.task):
        raise BadSetting(("args",), "`source` is a file, which takes no arguments. Remove them.")
    if model.images and (not model.data or locations.function(model.data)):
        raise BadSetting(("images",), "this is for a folder of images. Set `data` to that folder.")


def _check_application(model: ModelSettings) -> None:
    if model.run and not model.module:
        raise BadSetting(("run",), "name the modules to convert, as in `parts: {unet: {module: unet}}`.")
    if model.except_inside and not model.module:
        raise BadSetting(("except_inside",), "this is for a `module` of an application. Remove it.")
    if model.module and not model.run and model.data != IN_MEMORY:
        raise BadSetting(("module",), "this is for an application. Add `run`, a function that makes real calls of it.")
    if model.run and not locations.function(model.source):
        raise BadSetting(("source",), "with `run`, this is a `file.py:function` that returns the application.")
    for key in ("task", "weights", "inputs", "outputs", "state", "constants", *["data"] * (model.data != model.run)):
        if model.run and getattr(model, key):
            raise BadSetting((key,), "an application's samples, weights and calls are its own. Remove this.")


def _check_task(model: ModelSettings) -> None:
    if model.part and not model.task:
        raise BadSetting(("part",), "this is for a `task`. Add that, or remove this.")
    if model.task and model.part not in (parts := PARTS.get(model.task, (None,))):
        advice = (
            f"Choose from: {', '.join(map(str, parts))}; or build them all in a project."
            if any(parts)
            else "Remove this."
        )
        raise BadSetting(("part",), f"{model.task} is {len(parts)} engine{'s' * any(parts)}. {advice}")
    if model.task in NEED_TRANSFORMERS and not model.data:
        raise BadSetting(("data",), f"{model.task} is validated on real samples. Add a text file, images or audio.")


def check_files(model: ModelSettings, root: Path, read_data: bool = True) -> None:
    """The rules that depend on what kind of files the settings name."""
    is_pretrained = locations.is_pretrained(model.source, root) and sources.named(model.framework).hub_library
    if model.task in NEED_TRANSFORMERS and not is_pretrained:
        problem = "this needs a model of Transformers, as hf://owner/name or a folder, with `framework: torch`."
        raise BadSetting(("task",), f"{problem} Change those, or remove it.")
    is_a_path = read_data and model.data and not locations.function(model.data)
    reads_text = is_pretrained and is_a_path and (folders.for_a_processor(model, root) or [""])[0] == "text"
    if model.max_length and not (model.task or reads_text or (is_pretrained and not read_data)):
        raise BadSetting(("max_length",), "this is for a `task`, or a hub model whose `data` is text. Use `dims`.")
    if is_a_path and not (is_pretrained and folders.for_a_processor(model, root)):
        folders.sample_files(model, root)


def _check_hub(model: ModelSettings) -> None:
    hub = locations.hub_model(model.source)
    if not hub:
        if "://" in model.source:
            raise BadSetting(("source",), "a hub model is written hf://owner/name. Fetch others with `dvc import-url`.")
        if model.revision:
            raise BadSetting(("revision",), "this is for an hf:// source. Pass it in `args` if the function takes one.")
    elif not model.revision:
        raise BadSetting(("revision",), "a hub model can change. Add the commit's 40 hex digits, from its page.")
    elif not hub.file and not sources.named(model.framework).hub_library:
        raise BadSetting(("source",), f"name the model's file, as in hf://{hub.repo}/onnx/model.onnx.")


def check_engine(engine: EngineSettings, model: ModelSettings, is_quantized: bool = False) -> None:
    if engine.io == "fp16" and engine.precision != "fp16":
        raise BadSetting(("io",), "this needs `precision: fp16`. Set that, or remove it.")
    paths.named(engine.path).check(engine, model)
    if engine.precision in QUANTIZED and not (model.data or is_quantized):
        raise BadSetting(
            ("precision",),
            f"{engine.precision} is calibrated on real samples, and the model has no `data`. Add some, or use fp16. "
            "A model that is quantized already needs none under `precision: fp32`.",
        )
    _check_tolerances(engine, model)
    if engine.build.dla and engine.precision != "fp16":
        raise BadSetting(("build", "dla"), "this needs `precision: fp16`. Set that, or remove it.")
    for axis, dim in engine.dims.items():
        try:
            dim.over(model.dims.get(axis, Dim()))
        except ValidationError as error:
            problem = f"together with the model's dims, {error.errors()[0]['ctx']['error']}"
            raise BadSetting(("dims", axis), problem) from None


def _check_tolerances(engine: EngineSettings, model: ModelSettings) -> None:
    """Refuse those that would check nothing."""
    given = engine.tolerances.model_dump(exclude_none=True)
    if model.state or model.task in GENERATING:
        for key in given.keys() & {"metric", "max_accuracy_drop", "min_accuracy"}:
            raise BadSetting(("validate", key), "the steps of a model with state have no labels. Use `max_error`.")
    if engine.postprocess.nms:
        by_output = isinstance(limits := given.get("max_error"), dict) and limits.keys() - {"boxes", "*"}
        for key in given.keys() & {
            "min_cosine",
            "min_agreement",
            "max_accuracy_drop",
            *["max_error"] * bool(by_output),
        }:
            problem = "with `postprocess.nms`, the detections are compared as a whole."
            raise BadSetting(("validate", key), f"{problem} Use one `max_error`, or a `metric`.")


def check_path_is_stated(engine: EngineSettings, stated: set[str]) -> None:
    """Refuse a setting of another path on an engine that names no path. `stated` holds the engine's own keys."""
    for path in paths.every() if "path" not in engine.model_fields_set else ():
        for key in stated.intersection(path.own_settings):
            raise BadSetting((key,), f"this needs `path: {path.name}`. Add that, or remove it.")
