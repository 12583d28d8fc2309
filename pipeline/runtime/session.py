"""Call an engine that has `state` step by step. The state stays on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pipeline.errors import InputError
from pipeline.runtime import device_arrays
from pipeline.runtime.device_arrays import DeviceArray
from pipeline.runtime.manifest import Arrays, Manifest, Tensor
from pipeline.runtime.signature import Signature, flattened, wrong_dtype

Step = Callable[[Mapping[str, Any], dict[str, Any]], Arrays]


class Session:
    """One caller's state. Call it with the other inputs, as NumPy arrays or DeviceArrays, and get the other outputs.

    The state starts as zeros. A feed that holds some of it starts again from there. An engine takes any number of
    sessions, each on one thread at a time.
    """

    def __init__(self, manifest: Manifest, step: Step) -> None:
        self._manifest, self._signature, self._step = manifest, Signature(manifest), step
        self._state: dict[str, Any] = {}

    def __call__(self, feed: Mapping[str, Any]) -> Arrays:
        names = self._manifest.state
        feed = flattened(feed) if isinstance(feed, Mapping) else self._signature.inputs(feed)
        self._signature.inputs({**dict.fromkeys(names), **feed})
        given = {t.name: self._input(t, feed[t.name]) for t in self._manifest.inputs if t.name in feed}
        state = self._state if names.keys().isdisjoint(feed) else {}
        outputs = self._step({**(state or self._zeros(given)), **given}, state)
        self._state = state
        return outputs

    def reset(self) -> None:
        """Start again from zeros."""
        self._state = {}

    def _input(self, tensor: Tensor, value: Any) -> Any:
        if device_arrays.kind_of(value) is None:
            return self._signature.host_array(tensor, value, narrow=False)
        if not isinstance(value, DeviceArray) or tensor.name in self._signature.shape_inputs:
            raise InputError(f"A session cannot take this '{tensor.name}' on the GPU. Pass a NumPy array.")
        if value.dtype != tensor.dtype:
            raise wrong_dtype(tensor, value.dtype)
        return value

    def _zeros(self, given: Mapping[str, Any]) -> Arrays:
        """An axis that no other input has starts at its `min`. A task's cache does not grow, so it has its `max`."""
        sizes: dict[Any, int] = {
            a: own.max if self._manifest.task else own.min for a, own in self._manifest.dims.items()
        }
        for tensor in (tensor for tensor in self._manifest.inputs if tensor.name in given):
            sizes.update(zip(tensor.shape, given[tensor.name].shape, strict=False))
        return {t.name: t.zeros(t.at(sizes)) for t in self._manifest.inputs if t.name not in given}
