"""Read a model, and write its entries for params.yaml."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline import sources, tasks
from pipeline.api import request
from pipeline.config import legacy, locations
from pipeline.config.document import flow, scalar
from pipeline.config.fields import name_problem
from pipeline.config.model import DataSettings, SourceSettings
from pipeline.data.folders import IMAGE_SUFFIXES
from pipeline.data.infer_signature import ANONYMOUS, NOT_A_BATCH
from pipeline.data.interface import BATCH, Declared
from pipeline.detection.box_labels import yolo_file
from pipeline.errors import BadSetting, PipelineError
from pipeline.files import absolute, visible_files

_BATCH_RANGE = "{min: 1, opt: 1, max: 32}"
_GUESSED_RANGE = "{min: 128, opt: 128, max: 128}  # a guess: set the sizes that you serve"
_YOLO_IMAGES = "{size: 640, resize: letterbox, layout: nchw, scale: 0.00392156863}  # set your own size"
_NO_LABELS = "# No YOLO labels were found. To check mAP, give the model `labels`, and add validate: {metric: coco}"
_BUILDER = '''"""The architecture that the checkpoint's weights belong to."""

import torch


def build() -> torch.nn.Module:
    raise NotImplementedError("return your model here; the pipeline loads its weights")
'''


@dataclass(frozen=True)
class Entries:
    text: str
    deps: list[str]
    files: dict[str, str] = field(default_factory=dict)


def describe(model: Path | str, root: Path, data: Path | None = None) -> Entries:
    if data and not data.exists():
        raise PipelineError(f"--data: {data} does not exist.")
    if "://" in str(model) or locations.is_pretrained(str(model)):
        return _of_pretrained(str(model), root, data)
    return _of_file(Path(model), root, data)


def _relative(path: Path, root: Path) -> str:
    """Links stay in the path, as the user may point them elsewhere later. Only those that lead to the project go."""
    path = path.absolute()
    start = next(p for p in (path, *path.parents) if p.name == ".." or root.is_relative_to(p.resolve()))
    return Path(os.path.relpath(start.resolve() / path.relative_to(start), root)).as_posix()


def _entries(name: str, lines: Sequence[str], precisions: Sequence[str], of_engines: Sequence[str] = ()) -> str:
    text = f"models:\n  {name}:\n" + "".join(f"    {line}\n" for line in lines) + "\nengines:\n"
    own = "".join(f"    {line}\n" for line in of_engines)
    return text + "".join(f"  {name}-{p}:\n    model: {name}\n    precision: {p}\n{own}" for p in precisions)


def _outside_models(root: Path, *paths: Path | None) -> list[str]:
    texts = dict.fromkeys(_relative(path, root) for path in paths if path)
    return [text for text in texts if not text.startswith("models/")]


def _of_pretrained(address: str, root: Path, data: Path | None) -> Entries:
    """The ranges are left to the task, which takes them from the model's own limits."""
    hub = locations.hub_model(address)
    if "://" in address and not hub:
        raise PipelineError(f"{address} is no hub address. Write it as hf://owner/name.")
    found = request.of_address(address, {})
    if "framework" not in found:
        raise PipelineError(
            f"{address} names no model file that we know. Give hf://owner/name, or an .onnx file in it."
        )
    if locations.is_pretrained(address):
        pretrained = tasks.named(None)
        if not data:
            raise PipelineError(f"{address} is checked on real samples. Add --data, with a text file, images or audio.")
        model = pretrained.Pretrained(hub.repo if hub else address, found.get("revision"))
        task = pretrained.pick_task(model, DataSettings.model_construct(data=str(data)))
        found |= {"task": task} if task else {}
    own = {"framework": found["framework"], "source": address if hub else _relative(Path(address), root)} | found
    own |= {"data": _relative(data, root)} if data else {}
    name = _name(hub.repo.partition("/")[2] if hub else absolute(Path(address)).name)
    text = _entries(name, [f"{key}: {scalar(value)}" for key, value in own.items()], ["fp16"])
    return Entries(text, _outside_models(root, None if hub else Path(address), data))


def _of_yolo(model: Path, root: Path, data: Path | None) -> Entries:
    """Ultralytics keeps labels/ beside images/, and labelImg each file beside its image."""
    if not data:
        raise PipelineError(f"{model} is a detector, which is checked on real images. Add --data, with their folder.")
    labels = Path(re.sub(r"(.*)/images(/|$)", r"\1/labels\2", data.absolute().as_posix()))
    images = [file for file in visible_files(data) if file.suffix.lower() in IMAGE_SUFFIXES] if data.is_dir() else []
    found = next((place for place in (labels, data) if any(yolo_file(place, data, i).is_file() for i in images)), None)
    paths = {"source": model, "data": data, "labels": found}
    lines = [f"{key}: {scalar(_relative(path, root))}" for key, path in paths.items() if path]
    lines = ["framework: torch", "task: detection", *lines, f"images: {_YOLO_IMAGES}"]
    of_engine = ["postprocess: {nms: {layout: yolov8}}", "validate: {metric: coco}" if found else _NO_LABELS]
    text = _entries(_name(model.stem), lines, ["fp16"], of_engine)
    return Entries(text, _outside_models(root, *paths.values()))


def _of_file(model: Path, root: Path, data: Path | None) -> Entries:
    if locations.is_ultralytics(model):
        return _of_yolo(model, root, data)
    if not model.exists():
        raise PipelineError(f"{model} does not exist.")
    if advice := legacy.migration(model):
        raise PipelineError(f"{model}: {advice}")
    source = next((source for source in sources.every() if source.owns_file(model)), None)
    if not source:
        suffixes = ", ".join(suffix for source in sources.every() for suffix in source.suffixes)
        raise PipelineError(f"{model} is no SavedModel folder, and does not end in one of: {suffixes}.")
    framework = source.name
    name, path = _name(absolute(model).stem), _relative(model, root)
    lines, files = [f"source: {scalar(path)}"], {}
    if model.suffix == ".meta":
        lines.append("outputs: []  # name the output nodes")
        inputs = None
    elif source.holds_only_weights(model):
        try:
            source.check_weights(model)
        except BadSetting as error:
            raise PipelineError(error.problem) from None
        builder = f"models/{name.replace('-', '_')}_model.py"
        lines, files = (
            [f"source: {builder}:build  # fill in this function", f"weights: {scalar(path)}"],
            {builder: _BUILDER},
        )
        inputs = None
    else:
        inputs = _inputs(framework, model)
    if data:
        lines.append(f"data: {scalar(_relative(data, root))}")
    else:
        lines.append("# data: samples.npz  # real samples, by input name; without them the inputs are random")
        unlisted = "# This file lists no inputs: give `data`, or their shapes under `inputs`."
        lines += _input_lines(inputs) if inputs else [unlisted]
    text = _entries(name, [f"framework: {framework}", *lines], ("fp32", "fp16"))
    return Entries(text, _outside_models(root, model, data), files)


def _name(stem: str) -> str:
    text = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:60].strip("-")
    return name if not name_problem(name) and scalar(name) == name else f"model-{name}".strip("-")


def _inputs(framework: str, model: Path) -> Sequence[Declared] | None:
    settings = SourceSettings.model_validate({"framework": framework, "source": str(model.absolute())})
    try:
        return sources.named(framework).framework().load(settings).inputs
    except BadSetting as error:
        raise PipelineError(f"{model} cannot be read as it is, so write its entry by hand. {error}") from None


def _input_lines(inputs: Sequence[Declared]) -> list[str]:
    lines, axes = ["inputs:"], {}
    for tensor, shape in zip(inputs, named_shapes(inputs), strict=True):
        if tensor.shape is None:
            lines.append(f"  {scalar(tensor.name)}: {{dtype: {tensor.dtype}}}  # add its shape, or give `data`")
            continue
        axes.update(dict.fromkeys(axis for axis in shape if isinstance(axis, str)))
        lines.append(f"  {scalar(tensor.name)}: {{shape: {flow(shape)}, dtype: {tensor.dtype}}}")
    ranges = [f"  {scalar(axis)}: {_BATCH_RANGE if axis == BATCH else _GUESSED_RANGE}" for axis in axes]
    return [*lines, *(["dims:", *ranges] if ranges else [])]


def named_shapes(inputs: Sequence[Declared]) -> list[list[int | str]]:
    """Keep the model's names for axes. Axis 0 is the batch only where the inputs agree on it and no other is."""
    shapes = [
        [None if isinstance(a, str) and (ANONYMOUS.fullmatch(a) or not a.isidentifier()) else a for a in t.shape or ()]
        for t in inputs
    ]
    named = {axis for shape in shapes for axis in shape if isinstance(axis, str)}
    leading = {shape[0] for shape in shapes if shape and isinstance(shape[0], str)}
    batch = next((axis for axis in sorted(named) if BATCH in axis.lower()), None)
    first_is_batch = (
        leading <= {batch} if batch else len(leading) <= 1 and not any(NOT_A_BATCH.search(str(a)) for a in leading)
    )

    def name(tensor: Declared, position: int, axis: int | str | None) -> int | str:
        if not isinstance(axis, int) and ((batch and axis == batch) or (position == 0 and first_is_batch)):
            return BATCH
        return axis or re.sub(r"\W+", "_", f"axis{position}_{tensor.name}")

    return [
        [name(t, position, axis) for position, axis in enumerate(shape)]
        for t, shape in zip(inputs, shapes, strict=True)
    ]
