"""`trt-pipeline inspect`: describe an ONNX model or an engine."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir

from pipeline.building import parser
from pipeline.building.builder import Builder
from pipeline.cli import samples
from pipeline.config import legacy
from pipeline.console import say
from pipeline.errors import EngineError, PipelineError, SettingsError
from pipeline.graph import edit, files, lint, simplify
from pipeline.graph.rewrites import preparing
from pipeline.runtime import Engine, trt
from pipeline.runtime.engine import locate
from pipeline.workflow import host

_SHOWN_LAYERS = 20


def run(path: Path, backend: str, device: int, as_json: bool, allow_host_code: bool = False) -> None:
    if not path.exists():
        raise SettingsError(f"{path} does not exist. Give an .onnx file, an engine, or an engine's folder.")
    if path.suffix.lower() == ".onnx" or legacy.migration(path):
        found, lines = _of_model(path, trt.load(host.usable_backend(backend))), _model_lines
    else:
        found, lines = _of_engine(path, device, allow_host_code), _engine_lines
    say(json.dumps(found, indent=2) if as_json else "\n".join(lines(found)))


def _of_model(path: Path, backend: trt.Backend) -> dict[str, Any]:
    model = files.load(path)
    external = files.external_files(path)
    edit.name_nodes(model)
    operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in model.graph.all_nodes())
    found = {
        "kind": "onnx",
        "producer": " ".join(filter(None, (model.producer_name, model.producer_version))),
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "inputs": [_tensor(value) for value in model.graph.inputs if not value.is_initializer()],
        "outputs": list(map(_tensor, model.graph.outputs)),
        "weight_bytes": sum(tensor.nbytes for tensor in files.weights(model)),
        "external_files": external,
        "operators": dict(operators.most_common()),
        "backend": str(backend),
        "warnings": preparing.misread(model),
        "refused": _refused(model, backend),
    }
    if found["refused"]:
        simplify.prepare(model)
        simplify.lower(model)
    return found | {"refused_after_rewrites": _refused(model, backend) if found["refused"] else []}


def _tensor(value: ir.Value) -> dict[str, Any]:
    typed = value.type if isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED else None
    dtype = typed.dtype.numpy().name if typed else str(value.type)
    shape = None if value.shape is None else [a if isinstance(a, int) else a.value or "?" for a in value.shape]
    return {"name": value.name, "dtype": dtype, "shape": shape}


def _refused(model: ir.Model, backend: trt.Backend) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        files.save(model, graph := Path(folder, files.MODEL))
        try:
            lint.refuse_training_mode(model)
            builder = Builder(backend)
            parser.parse(builder, graph)
        except EngineError:
            raise
        except PipelineError as error:
            return list(error.faults) if isinstance(error, parser.Refused) else [" ".join(str(error).split())]
    return []


def _of_engine(path: Path, device: int, allow_host_code: bool) -> dict[str, Any]:
    manifest = locate(path, device, allow_host_code)[1]
    found = {
        "kind": "engine",
        **asdict(manifest),
        "verdict": manifest.verdict,
        "runs_here": True,
        "reason": None,
        "layers": [],
    }
    if manifest.holds_host_code and not allow_host_code:
        reason = "loading it would run code from its files. If you trust them, pass --allowHostCode."
        return found | {"runs_here": None, "reason": reason}
    try:
        with Engine.load(path, device, allow_host_code=allow_host_code, allow_failed=True) as engine:
            engine(samples.random(manifest, {}))
            return found | {"layers": engine.layers()}
    except EngineError as error:
        return found | {"runs_here": False, "reason": str(error)}


def _row(title: str, values: Iterable[object]) -> Iterator[str]:
    for number, value in enumerate(filter(None, values)):
        yield f"{'' if number else title:12}{value}"


def _pairs(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _ends(found: Mapping[str, Any]) -> Iterator[str]:
    for side in ("inputs", "outputs"):
        shapes = ("…" if t["shape"] is None else ", ".join(map(str, t["shape"])) for t in found[side])
        yield from _row(
            side.title(), (f"{t['name']} {t['dtype']}[{s}]" for t, s in zip(found[side], shapes, strict=True))
        )


def _model_lines(found: Mapping[str, Any]) -> Iterator[str]:
    yield from _row("ONNX", [f"opsets {_pairs(found['opsets'])}", found["producer"] and f"by {found['producer']}"])
    yield from _ends(found)
    yield from _row("Weights", [f"{found['weight_bytes'] / 2**20:.2f} MiB", *found["external_files"]])
    yield from _row("Operators", [_pairs(found["operators"])])
    yield from _row("Warnings", found["warnings"])
    yield from _row("Refused", found["refused"])
    if not found["refused"]:
        yield f"{found['backend']} parses this graph."
    elif found["refused_after_rewrites"]:
        yield f"{found['backend']} refuses this graph."
    else:
        yield f"{found['backend']} refuses this graph as it is, and takes it as `trt-pipeline convert` rewrites it."


def _engine_lines(found: Mapping[str, Any]) -> Iterator[str]:
    target, provenance = found["target"], found["provenance"]
    yield from _row("Engine", [f"{found['name']}: precision {found['precision']}, path {found['path']}"])
    yield from _ends(found)
    yield from _row("Profiles", (f"{number}: {_profile(profile)}" for number, profile in enumerate(found["profiles"])))
    yield from _row("Network", (f"{dtype}: {_pairs(counts)}" for dtype, counts in found["network"].items()))
    layers = [" ".join(filter(None, layer.values())) for layer in found["layers"]]
    more = f"and {len(layers) - _SHOWN_LAYERS} more, which --json lists" * (len(layers) > _SHOWN_LAYERS)
    yield from _row("Layers", [*layers[:_SHOWN_LAYERS], more])
    yield from _row("Options", [_pairs(found["options"]), *found["plugins"]])
    yield from _row("Built with", [_pairs(found["toolchain"]), target["gpu"] and f"for {target['gpu']}"])
    yield from _row(
        "Made from",
        [_pairs({k: provenance[k] for k in ("source", "revision", "weights", "data") if provenance.get(k)})],
    )
    yield from _row("Verdict", [": ".join(found["verdict"].values()) or "none; a project's is in artifacts/validate"])
    yield from _row("Hashes", (f"{name:10}{digest}" for name, digest in found["hashes"].items()))
    outcome = {
        True: "It runs on this machine.",
        False: "It does not run on this machine:",
        None: "It was not tried, as",
    }
    yield f"{outcome[found['runs_here']]} {found['reason'] or ''}".rstrip()


def _profile(profile: Mapping[str, Any]) -> str:
    texts = []
    for name, bounds in {**profile["shapes"], **profile["values"]}.items():
        low, opt, high = ("x".join(map(str, bounds[end])) or "scalar" for end in ("min", "opt", "max"))
        texts.append(f"{name} {opt}" if low == high else f"{name} {low} to {high}, tuned for {opt}")
    return "; ".join(texts)
