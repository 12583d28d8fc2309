"""An engine that takes the calls of one signature in a module's place, with PyTorch's tensors."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from pipeline.apps import calls, modules, recording
from pipeline.runtime import Engine
from pipeline.runtime.manifest import Shape
from pipeline.runtime.signature import Signature

_MOST_PLANS = 4096


class _Plan(NamedTuple):
    """How a call of some shapes is padded to a tuned size, and its outputs are cut back."""

    gaps: dict[str, list[int]]
    cuts: dict[str, tuple[slice, ...]]


class ModuleEngine:
    def __init__(self, module: torch.nn.Module, engine: Engine) -> None:
        self.engine, call = engine, engine.manifest.call
        forms = calls.from_json([call[key] for key in ("result", *recording.Pattern._fields)])
        self._result, *pattern = calls.as_imported(forms, module)
        self.pattern = recording.Pattern(*pattern)
        self._signature, self._device = Signature(engine.manifest), modules.device_of(module)
        self._dtypes = {tensor.name: calls.dtype_named(tensor.dtype) for tensor in engine.manifest.inputs}
        self._on = torch.device("cuda", engine.device.index) if engine.device else torch.device("cpu")
        self._plans = functools.lru_cache(_MOST_PLANS)(self._plan_for)
        self.count = 0
        self.is_on, self.seconds = True, 0.0  # in a trial

    def start(self, given: calls.Pieces) -> list[torch.Tensor]:
        """Queue the engine, and return its outputs. The arguments stay as they are until `result`."""
        return self._outputs(dict(zip(self.engine.manifest.call["inputs"], given.tensors, strict=True)))

    def result(self, outputs: list[torch.Tensor], given: calls.Pieces) -> Any:
        result = calls.Assembly(outputs, self._device or given.tensors[0].device, given).result(self._result)
        self.count += 1
        return result

    def _plan_for(self, shapes: tuple[Shape, ...]) -> _Plan:
        self._signature.check_shapes(shapes)
        manifest, padding = self.engine.manifest, self.engine.padding
        if not padding or self._signature.shape_inputs:
            return _Plan({}, {})
        feed = {tensor.name: tensor.zeros(shape) for tensor, shape in zip(manifest.inputs, shapes, strict=True)}
        lengths = padding.lengths(feed)
        gaps = {
            name: [n for size, own in zip(shape[::-1], feed[name].shape[::-1], strict=True) for n in (0, size - own)]
            for name, shape in padding.shapes(feed, lengths).items()
        }
        return _Plan(gaps, padding.cuts(lengths))

    def _outputs(self, given: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        engine, plan = self.engine, self._plans(tuple([tuple(given[name].shape) for name in self._dtypes]))
        feed: dict[str, Any] = {name: given[name].detach().to(self._on, dtype) for name, dtype in self._dtypes.items()}
        feed |= {name: torch.nn.functional.pad(feed[name], gaps) for name, gaps in plan.gaps.items()}
        for name in self._signature.shape_inputs if engine.device else feed:
            feed[name] = feed[name].cpu().numpy()
        found = {name: torch.as_tensor(array) for name, array in engine(feed).items()}
        found |= {name: found[name][part].contiguous() for name, part in plan.cuts.items()}
        return [found[own.name] for own in engine.manifest.outputs]
