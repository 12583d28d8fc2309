"""`trt-pipeline convert`: one ONNX file to a checked engine, through the stages' own code."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from pipeline.cli import trtexec
from pipeline.config import legacy
from pipeline.console import say, warn
from pipeline.engine import timing_cache
from pipeline.errors import PipelineError, SettingsError
from pipeline.files import write_bytes
from pipeline.graph import files, text
from pipeline.report import metrics, wording
from pipeline.runtime.manifest import Manifest, sidecar
from pipeline.sources.onnx import declared
from pipeline.stages import oneoff

_FLAGS = "Here `dims` and `inputs` are --minShapes, --optShapes and --maxShapes, and `data` is --data."


def run(options: Namespace) -> None:
    source = _source(options)
    model = files.load(source)
    outputs = [path for path in (options.engine, options.text, options.timingCacheFile) if path]
    for path in outputs:
        _check_output(
            path, [source, *(source.parent / name for name in files.external_files(model)), options.data], outputs
        )
    result: dict[str, Any] = {}
    if options.text:
        write_bytes(options.text, text.readable(model).encode())
        result["text"] = str(options.text)
    if options.engine or not options.text:
        with contextlib.redirect_stdout(sys.stderr) if options.json else contextlib.nullcontext():
            result |= _convert(source, model, options)
    say(json.dumps(result, indent=2) if options.json else _summary(result))
    if result.get("status") == metrics.FAILED:
        kept = "" if result["engine"] else " It is not saved; --keepFailed saves it."
        advice = "Try a higher precision, or raise --maxError." if options.data else "Check on real samples: --data."
        raise PipelineError(f"The engine misses its tolerance.{kept} {advice}")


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


def _convert(source: Path, model: ir.Model, options: Namespace) -> dict[str, Any]:
    inputs = [declared(value) for value in model.graph.inputs if not value.is_initializer()]
    settings, engine = trtexec.settings_of(inputs, options)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        weights = {os.path.normpath(name) for name in files.external_files(model)}
        free = next(name for n in itertools.count() if (name := "_" * n + files.MODEL) not in map(str.lower, weights))
        settings["source"] = _bring(source, root / "models" / free, root)
        for name in weights:
            if ".." not in Path(name).parts and not Path(name).is_absolute():  # `save` explains the others
                _bring(source.parent / name, root / "models" / name, root)
        if options.data:
            settings["data"] = _bring(options.data, root / f"data{options.data.suffix}", root)
        try:
            with timing_cache.kept_in(options.timingCacheFile):
                folder, verdict = oneoff.run(root, settings, engine)
        except PipelineError as error:
            raise type(error)(_in_flags(str(error), random=not options.data)) from error
        manifest = Manifest.load(folder)
        if options.timingCacheFile and manifest.backend == "rtx":
            warn(f"TensorRT-RTX times no layers, so {options.timingCacheFile} is neither read nor written.")
        saved = options.engine if verdict["status"] != metrics.FAILED or options.keepFailed else None
        if saved:
            named_by = {"source": source.name, "data": options.data and options.data.name}
            provenance = {**manifest.provenance, **named_by, "verdict": {k: verdict[k] for k in ("status", "reason")}}
            write_bytes(saved, (folder / manifest.file).read_bytes())
            replace(manifest, name=saved.name, file=saved.name, provenance=provenance).write(sidecar(saved))
    return {
        "engine": saved and str(saved),
        "manifest": saved and str(sidecar(saved)),
        "precision": manifest.precision,
        **verdict,
    }


def _in_flags(message: str, random: bool) -> str:
    """Add what a stage's message means here, where there is no params.yaml."""
    if message.startswith("images:"):
        return "--data takes arrays. Save the preprocessed images with np.savez, or use a project: `trt-pipeline init`."
    if random and message.startswith("reference@"):
        return f"{message}\nThe inputs are random, which the model may not take. Give real samples with --data."
    return f"{message}\n{_FLAGS}" if re.search(r"`(dims|inputs|data)`|^(dims|inputs|data)\b", message) else message


def _bring(original: Path, copy: Path, root: Path) -> str:
    """Link a file or folder into the throwaway project, so that no path of this machine reaches the manifest."""

    def link(source: str | Path, target: str | Path) -> None:
        try:
            os.link(Path(source).resolve(), target)
        except FileExistsError:
            raise  # a copy would write through the link that is there
        except OSError:
            shutil.copyfile(source, target)

    copy.parent.mkdir(parents=True, exist_ok=True)
    if original.is_dir():
        shutil.copytree(original, copy, copy_function=link)
    else:
        link(original, copy)
    return copy.relative_to(root).as_posix()


def _summary(result: dict[str, Any]) -> str:
    lines = [f"Wrote {result['text']}."] if "text" in result else []
    if "status" in result:
        error = f", error {wording.error(result)}" if result["error"] is not None else ""
        saved = f"Wrote {result['engine']} and its manifest" if result["engine"] else "Saved no engine"
        hint = "" if result["engine"] or result["status"] == metrics.FAILED else " --saveEngine=FILE saves it."
        lines.append(f"{saved}: {result['precision']}, {result['status']}{error}.{hint}")
    return "\n".join(lines)
