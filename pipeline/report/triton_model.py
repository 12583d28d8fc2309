"""Serve an engine through Triton's Python backend. `package` copies this file as model.py.

Triton's Python needs NumPy, cuda-bindings, trt-pipeline, and the TensorRT that engine/manifest.json names.
Arrays cross through DLPack: under NumPy 2, a Triton built for NumPy 1 gives wrong values from `as_numpy`.
"""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from pipeline.runtime import Engine, EngineError


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"], "engine")
        self._batching = json.loads(args["model_config"]).get("max_batch_size", 0) > 0
        self._engine = Engine.load(folder, int(args["model_instance_device_id"]))
        self._engine.warm_up()

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [self._feed(request) for request in requests]
        if self._batching and len(feeds) > 1:
            try:
                return [self._response(outputs) for outputs in self._joined(feeds)]
            except (EngineError, ValueError):
                pass  # one at a time, a wrong request fails alone
        return [self._alone(feed) for feed in feeds]

    def finalize(self) -> None:
        self._engine.close()

    def _feed(self, request: Any) -> dict[str, Any]:
        arrays = {tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()}
        return {t.name: arrays[t.name] if t.shape else arrays[t.name].reshape(()) for t in self._engine.manifest.inputs}

    def _joined(self, feeds: list[dict[str, Any]]) -> list[dict[str, Any]]:
        outputs = self._engine({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
        ends = itertools.accumulate((len(next(iter(feed.values()))) for feed in feeds), initial=0)
        return [{name: array[a:b] for name, array in outputs.items()} for a, b in itertools.pairwise(ends)]

    def _alone(self, feed: dict[str, Any]) -> Any:
        try:
            return self._response(self._engine(feed))
        except EngineError as error:
            return triton.InferenceResponse([], triton.TritonError(str(error)))

    @staticmethod
    def _response(outputs: dict[str, Any]) -> Any:
        tensors = [triton.Tensor.from_dlpack(name, np.atleast_1d(array)) for name, array in outputs.items()]
        return triton.InferenceResponse(tensors)
