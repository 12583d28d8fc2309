"""`trt-pipeline infer`: run and time an engine, and show or save what it gives."""

from __future__ import annotations

import functools
import io
import json
import zipfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.cli import answers, samples
from pipeline.config.task_kinds import GENERATING
from pipeline.console import say
from pipeline.data import folders, images
from pipeline.detection import drawing
from pipeline.errors import PipelineError, SettingsError
from pipeline.files import visible_files, write_bytes
from pipeline.runtime import Engine
from pipeline.runtime.engine import locate
from pipeline.runtime.manifest import Array, Arrays
from pipeline.runtime.signature import Signature
from pipeline.speed import timing
from pipeline.tasks import serving

_SHOWN_VALUES = 8


def run(options: Namespace) -> None:
    if bool(options.engine) == bool(options.model):
        raise SettingsError("Name one engine, as in `infer model.trt` or `infer --model=model.trt`.")
    path = options.engine or options.model
    if options.output and (
        options.output.suffix not in (".npz", *answers.SUFFIXES)
        or options.output.resolve() in map(Path.resolve, options.input)
    ):
        raise SettingsError("--output takes an .npz file, or for a task a .jsonl or .npy file, other than the input.")
    for file in (file for file in options.input if not file.exists()):
        raise SettingsError(f"--input: {file} does not exist.")
    folder, manifest = locate(
        path if path.is_file() else serving.folders_of(path)[-1], options.device, options.allowHostCode
    )
    generates = manifest.task.get("name") in GENERATING and "end" in manifest.task and (options.text or options.input)
    if (options.maxNewTokens or options.language) and not generates:
        raise SettingsError("--maxNewTokens and --language are for generating, from --text or from audio.")
    if generates or (options.output and options.output.suffix in answers.SUFFIXES):
        answers.run(path, manifest, options, _permissions(options))
        return
    options.input = [file for own in options.input for file in (_samples_in(own) if own.is_dir() else [own])]
    if options.draw:
        drawing.check_drawing(manifest, options.input, options.draw)
    feed, origin = samples.of_a_task(folder, manifest, options) or samples.read(manifest, options)
    batches = list(samples.in_batches(manifest, feed)) if options.input or options.text else [(feed, None)]
    first, signature = batches[0][0], Signature(manifest)
    signature.profile(signature.call(first))  # a wrong shape is refused before the engine loads
    with Engine.load(path, options.device, **_permissions(options)) as engine:
        outputs = _joined([(engine(batch), batch, rows) for batch, rows in batches])
        latency = asdict(timing.latency(functools.partial(engine, first), options.seconds))
        if engine.has_device_time:
            latency["device_ms"] = round(engine.device_time(first, min(latency["calls"], 100)), 4)
    if options.output:
        write_bytes(options.output, _archive(outputs))
    result: dict[str, Any] = {
        "engine": str(path),
        "input": origin + f", in {len(batches)} batches" * (len(batches) > 1),
        "inputs": {name: _described(array) for name, array in feed.items()},
        "outputs": {name: _described(array) for name, array in outputs.items()},
        "timing": {"shapes": {name: array.shape for name, array in first.items()}, **latency},
        "saved": options.output and str(options.output),
    }
    if options.draw or (manifest.postprocessing and (folders.by_kind(options.input) or [""])[0] == "images"):
        sizes = [images.opened(file, "L").size for file in options.input]
        found = drawing.in_images(outputs, sizes, samples.preprocessing(manifest, options))
        result["detections"] = dict(zip(map(str, options.input), found, strict=True))
        if options.draw:
            drawing.draw(options.input[0], found[0], options.draw)
    say(json.dumps(result, indent=2) if options.json else _text(result))


def _permissions(options: Namespace) -> dict[str, Any]:
    return {"allow_host_code": options.allowHostCode, "allow_failed": options.allowFailed}


def _samples_in(folder: Path) -> list[Path]:
    if not (found := folders.by_kind(visible_files(folder))):
        raise SettingsError(f"--input: {folder} holds no text, images or audio. Name an .npz or .npy file itself.")
    return found[1]


def _joined(results: Sequence[tuple[Arrays, Arrays, int | None]]) -> Arrays:
    """Join the outputs of the batches that one feed was cut into."""
    if results[0][2] is None:
        return results[0][0]
    for outputs, batch, _ in results:
        for name, array in outputs.items():
            if array.shape != (len(next(iter(batch.values()))), *results[0][0][name].shape[1:]):
                raise PipelineError(
                    f"The engine does not take this many samples, and '{name}' has no batch axis to join the parts "
                    "along. Give one batch."
                )
    return {name: np.concatenate([outputs[name][:rows] for outputs, _, rows in results]) for name in results[0][0]}


def _archive(outputs: Arrays) -> bytes:
    """np.savez takes names as keywords, and so refuses an output called `file`."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
    return content.getvalue()


def _described(array: Array) -> dict[str, Any]:
    finite = array[np.isfinite(array)].astype(np.float64)
    spread = {name: float(getattr(finite, name)()) if finite.size else None for name in ("min", "mean", "max")}
    first = [value if np.isfinite(value) else str(value) for value in array.ravel()[:_SHOWN_VALUES].tolist()]
    return {
        "dtype": array.dtype.name,
        "shape": array.shape,
        **spread,
        "not_finite": array.size - finite.size,
        "first": first,
    }


def _text(result: dict[str, Any]) -> str:
    lines = [f"{result['engine']} on {result['input']}"]
    for side in ("inputs", "outputs"):
        for name, found in result[side].items():
            spread = ", ".join(f"{key} {found[key]:.4g}" for key in ("min", "mean", "max") if found[key] is not None)
            broken = f"; {found['not_finite']} values are NaN or infinite" if found["not_finite"] else ""
            lines.append(f"  {side[:-1]:6} {name} {found['dtype']}{list(found['shape'])}: {spread}{broken}")
            if side == "outputs":
                values = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in found["first"])
                lines.append(f"         {' '.join(values)}{' …' * bool(np.prod(found['shape']) > _SHOWN_VALUES)}")
    for file, found in result.get("detections", {}).items():
        lines.append(f"{file}: {len(found)} detections")
        lines += [f"  class {each['label']}, score {each['score']:.2f}, at {each['box']}" for each in found]
    times = result["timing"]
    shapes = ", ".join("x".join(map(str, shape)) or "scalar" for shape in times["shapes"].values())
    alone = f"; {times['device_ms']:.3f} ms on the GPU" if "device_ms" in times else ""
    lines.append(
        f"At {shapes}: p50 {times['p50_ms']:.3f} ms and p99 {times['p99_ms']:.3f} ms from NumPy, "
        f"over {times['calls']} calls{alone}."
    )
    return "\n".join([*lines, *([f"Wrote {result['saved']}."] if result["saved"] else [])])
