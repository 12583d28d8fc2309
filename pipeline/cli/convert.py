"""`trt-pipeline convert`: one ONNX file to a checked engine, through the same steps as a project."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from pipeline import backends
from pipeline.api import conversion, publishing, scratch
from pipeline.api.request import Request
from pipeline.building import timing_cache
from pipeline.cli import entries, samples, trtexec, trtexec_options
from pipeline.config import legacy
from pipeline.console import say, warn
from pipeline.data import folders
from pipeline.data.interface import Declared
from pipeline.errors import BadSetting, PipelineError, SettingsError, ShapeError
from pipeline.files import copy_files, visible_files, write_bytes
from pipeline.graph import files, text
from pipeline.graph.rewrites import quantized
from pipeline.report import wording
from pipeline.results import FAILED, Verdict
from pipeline.runtime import cuda, refit
from pipeline.runtime.manifest import FILE_NAME, Manifest, Tensor, sidecar
from pipeline.sources.onnx.source import declared

_SHAPES_AND_DATA = ("dims", "inputs", "data", "precision")
_FLAGS = "Here `dims` and `inputs` are --minShapes, --optShapes and --maxShapes, and `data` is --data."


def run(options: Namespace) -> None:
    source = _source(options)
    if options.device:
        _choose_gpu(options.device)
    model = files.load(source)
    external = files.external_files(source)
    outputs = [path for path in (options.engine, options.text, options.timingCacheFile) if path]
    for path in outputs:
        _check_output(path, [source, *(source.parent / name for name in external), options.data], outputs)
    result: dict[str, Any] = {}
    if options.text:
        write_bytes(options.text, text.readable(model).encode())
        result["text"] = str(options.text)
    if options.text and not options.engine:
        say(json.dumps(result, indent=2) if options.json else f"Wrote {options.text}.")
        return
    with contextlib.redirect_stdout(sys.stderr) if options.json else contextlib.nullcontext():
        saved, manifest, verdict = _convert(source, model, options)
    if options.json:
        result |= {"engine": saved and str(saved), "manifest": saved and str(sidecar(saved))}
        say(json.dumps({**result, "precision": manifest.precision, **verdict.to_json()}, indent=2))
    else:
        say(f"Wrote {options.text}.\n" * bool(options.text) + _summary(saved, manifest, verdict))
    if verdict.status == FAILED:
        kept = "" if saved else " It is not saved; --keepFailed saves it."
        raise PipelineError(f"The engine misses its tolerance.{kept} {_advice(verdict, manifest, options)}".rstrip())


def _advice(verdict: Verdict, manifest: Manifest, options: Namespace) -> str:
    """Name the flags that can help. The verdict's reason has the rest."""
    if verdict.first_difference not in ("precision", "engine") or {"shape", "run"} & set(verdict.failed_checks):
        return ""
    if not options.data:
        return "Check on real samples: --data."
    if "finite" in verdict.failed_checks:
        return "No tolerance allows NaN or infinity." + " Try --bf16, which has float32's range." * (
            manifest.precision == "fp16"
        )
    remedies = ["try a higher precision"] * (manifest.precision != "fp32")
    remedies += ["raise --maxError"] * (set(verdict.failed_checks) <= {"error", "small"})
    return f"You can {', or '.join(remedies)}." if remedies else ""


def _source(options: Namespace) -> Path:
    if options.uff or options.deploy:
        raise SettingsError(legacy.UFF if options.uff else legacy.CAFFE)
    if bool(options.model) == bool(options.onnx):
        raise SettingsError("Name one ONNX file, as in `convert model.onnx -o model.trt` or `--onnx=model.onnx`.")
    for path in filter(None, (options.model, options.onnx, options.data)):
        if not path.exists():
            raise SettingsError(f"{path} does not exist.")
    return Path(options.model or options.onnx)


def _check_output(path: Path, inputs: list[Path | None], outputs: list[Path]) -> None:
    if path.exists() and not path.is_file():
        raise SettingsError(f"{path} is a folder or a device. Name a file, such as model.trt.")
    if sum(other.resolve() == path.resolve() for other in (*inputs, *outputs) if other) > 1:
        raise SettingsError(f"{path} is given twice, and would be overwritten. Choose another name.")
    if path.suffix.lower() in (".onnx", ".npz", ".npy"):
        raise SettingsError(f"{path} is a name for a model or its samples. Choose another, such as model.trt.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise SettingsError(f"{path.parent} is not writable. Choose another folder.")


def _convert(source: Path, model: ir.Model, options: Namespace) -> tuple[Path | None, Manifest, Verdict]:
    """Return where the engine is saved, if it is, with its manifest and its verdict."""
    inputs = [declared(value) for value in model.graph.inputs if not value.is_initializer()]
    shapes, profiles = trtexec.settings_of(inputs, options)
    settings = {
        "framework": "onnx",
        **shapes,
        **trtexec_options.settings_of(options, profiles, model.graph, _is_fp16(model)),
    }
    if options.data and any(file.suffix.lower() in folders.IMAGE_SUFFIXES for file in _files_in(options.data)):
        settings["images"] = _image_settings(inputs, shapes["dims"], options)
    if options.stripWeights and options.engine and (weights := options.engine.with_name(refit.WEIGHTS)).exists():
        raise SettingsError(f"--stripWeights would overwrite {weights}. Remove that, or choose another folder.")
    with scratch.folder() as temporary:
        with _errors_in_flags(random=not options.data), timing_cache.kept_in(options.timingCacheFile):
            request = Request.parse(source, options.data, settings, is_quantized=quantized.has_own_scales(model))
            done = conversion.convert(request, temporary, reuse=not options.timingCacheFile)  # which a build writes
        folder, verdict = done.folder, done.verdict
        manifest = Manifest.load(folder)
        if options.timingCacheFile and not (backend := backends.named(manifest.backend)).times_tactics:
            warn(f"{backend.title} times no layers, so {options.timingCacheFile} is neither read nor written.")
        saved: Path | None = options.engine if verdict.status != FAILED or options.keepFailed else None
        if saved:
            _save(folder, manifest, saved)
    return saved, manifest, verdict


def _save(folder: Path, manifest: Manifest, engine: Path) -> None:
    """Its plugins and any stripped weights go beside the engine."""
    own = publishing.listed_files(engine.parent, Manifest.read(sidecar(engine))) if sidecar(engine).exists() else set()
    publishing.refuse_overwriting(engine.parent, manifest.files, own, folder)
    replace(manifest, name=engine.name, file=engine.name).save(folder)
    beside = {engine.parent / name: folder / name for name in manifest.files}
    copy_files({engine: folder / manifest.file, **beside, sidecar(engine): folder / FILE_NAME})


def _is_fp16(model: ir.Model) -> bool:
    sizes = Counter[ir.DataType]()
    for tensor in files.weights(model):
        sizes[tensor.dtype] += tensor.size
    return bool(sizes) and sizes.most_common(1)[0][0] == ir.DataType.FLOAT16


def _files_in(data: Path) -> list[Path]:
    """A folder that holds arrays is read as those, whatever else is in it."""
    found = visible_files(data) if data.is_dir() else [data]
    return [file for file in found if file.suffix.lower() in folders.ARRAY_SUFFIXES] or found


def _image_settings(inputs: Sequence[Declared], dims: Mapping[str, Any], options: Namespace) -> dict[str, Any]:
    shape = [dims.get(str(axis), {}).get("opt", axis) for axis in entries.named_shapes(inputs)[0]]
    if len(inputs) > 1 or len(shape) != 4:
        raise SettingsError("Images need a model with one input of four axes. Give --data as an .npz.")
    if not all(isinstance(size, int) for size in shape[1:]):
        raise SettingsError("The model does not fix the size of its images. Give it with --shapes or --optShapes.")
    tensor = Tensor(inputs[0].name, str(inputs[0].dtype), tuple(shape))
    images = samples.image_settings(tensor, (1, *shape[1:]), options)
    say(f"The samples are {samples.describe(images)}. --resize, --scale, --mean, --std and --bgr change that.")
    return images.model_dump(exclude_unset=True)


def _choose_gpu(number: int) -> None:
    """The steps use the first GPU that CUDA shows."""
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    if shown is not None and number >= len(shown.split(",")):
        raise SettingsError(f"--device={number}: CUDA_VISIBLE_DEVICES shows no such GPU.")
    os.environ["CUDA_VISIBLE_DEVICES"] = str(number) if shown is None else shown.split(",")[number]
    if not cuda.find_gpu():
        raise SettingsError(f"--device={number}: there is no such GPU. `nvidia-smi -L` lists them.")


@contextlib.contextmanager
def _errors_in_flags(random: bool) -> Iterator[None]:
    """The steps name settings in their advice, and here those are flags."""
    try:
        yield
    except BadSetting as error:
        raise SettingsError(f"{error}\n{_FLAGS}" if error.key[0] in _SHAPES_AND_DATA else str(error)) from error
    except ShapeError as error:
        advice = "\nThe inputs are random, which the model may not take. Give real samples with --data." * random
        raise ShapeError(f"{error}\n{_FLAGS}{advice}") from error


def _summary(saved: Path | None, manifest: Manifest, verdict: Verdict) -> str:
    error = f", error {wording.error(verdict)}" if verdict.error is not None else ""
    done = f"Wrote {saved} and its manifest" if saved else "Saved no engine"
    hint = "" if saved or verdict.status == FAILED else " --saveEngine=FILE saves it."
    return f"{done}: {manifest.precision}, {verdict.status}{error}.{hint}"
