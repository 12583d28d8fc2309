"""Take small models through the real steps. `probe.ask` runs each of these functions."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline import registry
from pipeline.api import conversion
from pipeline.api.request import Request
from pipeline.config.engine import EngineSettings
from pipeline.dependencies.memo import Memo
from pipeline.errors import SettingsError
from pipeline.workflow.host import Host

_MODELS = {
    "products": (
        "(float[batch, 64] x) => (float[batch, 64] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }",
        (64, 64),
        (64,),
    ),
    "convolutions": (
        "(float[batch, 32, 8, 8] x) => (float[batch, 32, 4, 4] y) { h = Conv(x, a) r = Relu(h) y = Conv(r, b) }",
        (32, 32, 3, 3),
        (32, 8, 8),
    ),
}


def _obstacle(host: Host, settings: dict[str, Any]) -> str | None:
    engine = host.with_backend(EngineSettings.model_validate({"model": "trial", **settings}))
    refusal = host.refusal(engine)
    return refusal.problem if refusal else host.obstacle(engine, engine.precision)


def abilities(backend: str, folder: str) -> dict[str, Any]:
    """Return why each precision and path cannot be built here, or None, by the rules that `plan` applies."""
    host = Host(Memo(Path(folder)))
    choices = {
        "precision": ("fp32", "fp16", "bf16", "int8", "fp8"),
        "path": tuple(registry.PATHS),
    }
    return {
        f"{key}s": {value: _obstacle(host, {"backend": backend, key: value}) for value in values}
        for key, values in choices.items()
    }


def attempt(model: str, text: str) -> dict[str, Any]:
    """Return the status of an engine with these settings; `unsupported` where they are refused with a reason."""
    settings = json.loads(text)
    if obstacle := _obstacle(Host.without_project(), settings):
        return {"status": "unsupported", "reason": obstacle}
    graph, weight, sample = _MODELS[model]
    proto, generator = (
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> trial {graph}'),
        np.random.default_rng(0),
    )
    for name in "ab":
        values = generator.standard_normal(weight, np.float32) / np.prod(weight[1:]) ** 0.5
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    samples = generator.uniform(-1, 1, (64, *sample)).astype(np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            request = Request.parse(proto, samples, {"dims": {"batch": {"max": 8}}, **settings})
            verdict = conversion.convert(request, Path(scratch), reuse=False).verdict
        except SettingsError as error:
            return {"status": "unsupported", "reason": str(error)}
    return {"status": verdict.status, "reason": verdict.reason, "measured_error": verdict.error}
