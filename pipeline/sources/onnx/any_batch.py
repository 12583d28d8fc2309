"""Run a file whose batch size is fixed at any other, and find a graph that does the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.data import batches
from pipeline.data.interface import Interface
from pipeline.errors import BadSetting
from pipeline.graph import canonical, cpu, files
from pipeline.graph.rewrites.fixed_batch import FreeBatchSize
from pipeline.runtime.manifest import Array, Arrays, Tensor

_ROUNDING = {False: 1e-4, True: 1e-2}  # by whether the file is in half precision


@dataclass(frozen=True)
class _Dynamic:
    is_rewritten: bool
    axes: dict[str, int | None]  # of each output, along which it grows with the batch


class AnyBatch:
    def __init__(self, path: Path, original: Callable[[Arrays], Arrays], interface: Interface, size: int) -> None:
        self._path, self._original, self._interface, self._size = path, original, interface, size
        self._found: _Dynamic | None = None

    def run(self, feed: Arrays) -> Arrays:
        """The results are always those of the file itself, a batch of its own size at a time."""
        if batches.row_count(feed, self._interface) == self._size:
            return self._original(feed)
        if not (dynamic := self._dynamic(feed)):
            raise BadSetting(
                ("dims", str(self._interface.batch)),
                f"the file fixes the batch size at {self._size} inside its graph, in a way that cannot be rewritten. "
                f"Export it again with a dynamic batch, or keep the batch at {self._size}.",
            )
        return self._in_turns(feed, dynamic.axes)

    def graph(self, example: Arrays) -> ir.Model:
        dynamic = self._dynamic(example)
        return self._graph(bool(dynamic and dynamic.is_rewritten))

    def _graph(self, is_rewritten: bool) -> ir.Model:
        model = files.load(self._path)
        if is_rewritten:
            FreeBatchSize(self._size).apply(model)
        return model

    def _in_turns(self, feed: Arrays, axes: dict[str, int | None]) -> Arrays:
        count, size = batches.row_count(feed, self._interface), self._size
        groups = [[min(row, count - 1) for row in range(first, first + size)] for first in range(0, count, size)]
        parts = [self._original(batches.take_rows(feed, self._interface, rows)) for rows in groups]
        joined = dict(parts[0])
        for name, axis in axes.items():
            if axis is not None:
                kept = range(parts[0][name].shape[axis] * count // size)
                joined[name] = np.concatenate([part[name] for part in parts], axis).take(kept, axis)
        return joined

    def _dynamic(self, feed: Arrays) -> _Dynamic | None:
        """Try the graph as it is, and then rewritten, on rows that differ in every input."""
        if self._found:
            return self._found
        own = batches.resize(feed, self._interface, {str(self._interface.batch): self._size})
        shapes = {name: array.shape for name, array in self._original(own).items()}
        probe = self._with_other_rows(own)
        for is_rewritten in (False, True):
            model = self._graph(is_rewritten)
            is_half = any(tensor.dtype.itemsize == 2 for tensor in files.weights(model))
            canonical.conform(model, self._interface.inputs, _open_outputs(model))
            with contextlib.suppress(cpu.CannotRun):
                got = cpu.faithful_runner(model)(probe)
                axes = {name: _growing_axis(shapes[name], array.shape) for name, array in got.items()}
                want = self._in_turns(probe, axes)
                if all(_agree(got[name], want[name], _ROUNDING[is_half]) for name in got):
                    self._found = _Dynamic(is_rewritten, axes)
                    break
        return self._found

    def _with_other_rows(self, own: Arrays) -> Arrays:
        """Add a copy for each input, in which that ends in zeros. Samples often have the same mask in every row."""
        axes = {t.name: axis for t in self._interface.inputs if (axis := self._interface.batch_axis(t)) is not None}
        probe = dict(own)
        for name, axis in axes.items():
            padded = np.array(own[name])
            if axis < padded.ndim - 1:
                padded[..., (padded.shape[-1] + 1) // 2 :] = 0
            copies = (padded if other == name else own[name] for other in axes)
            probe[name] = np.concatenate([own[name], *copies], axis)
        return probe


def _open_outputs(model: ir.Model) -> list[Tensor]:
    outputs = model.graph.outputs
    return [Tensor(str(v.name), v.dtype.numpy().name, (-1,) * len(v.shape or ())) for v in outputs if v.dtype]


def _growing_axis(before: tuple[int, ...], after: tuple[int, ...]) -> int | None:
    return next((axis for axis, (old, new) in enumerate(zip(before, after, strict=False)) if old != new), None)


def _agree(got: Array, want: Array, limit: float) -> bool:
    got, want = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (got, want))
    return got.shape == want.shape and bool(np.linalg.norm(got - want) <= limit * np.linalg.norm(want))
