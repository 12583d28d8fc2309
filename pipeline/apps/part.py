"""One module of an application as a model of its own, which takes and gives tensors by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from pipeline.apps import axes, calls, fingerprint, modules, recording
from pipeline.apps.calls import Unsupported
from pipeline.apps.recording import Calls, Run
from pipeline.data.feeds import Dataset, Feed
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Arrays

SECOND = "#2"  # after a module's path, it names the calls of its second most frequent signature


class Part(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, described: dict[str, Any], recorded: Calls | None = None) -> None:
        """`described` is the manifest's `call`."""
        super().__init__()
        self.training, self.module, self.described, self._recorded = False, module, described, recorded
        self._arguments, self._result = (
            calls.in_float32(calls.from_json(described[k])) for k in ("arguments", "result")
        )

    @classmethod
    def of(cls, path: str, module: torch.nn.Module, recorded: Calls) -> Part:
        described = {"module": path, **recorded.pattern._asdict(), "result": recorded.result}
        return cls(module, described | {"inputs": recorded.inputs, "made_from": fingerprint.of(module)}, recorded)

    @classmethod
    def recorded_in(cls, app: object, run: Run, name: str, callers: Iterable[str]) -> Part:
        """`name` is the setting `module`, and `callers` is `except_inside`."""
        path = name if name in (held := modules.every(app)) else name.removesuffix(SECOND)
        module, rank = modules.at(held, path), int(path != name)
        others = {other: modules.at(held, other, "except_inside") for other in callers}
        if not (found := recording.record(app, run, {path: module} | others).get(path)):
            raise BadSetting(("module",), f"`run` never calls '{path}'. Name a module inside it that is called.")
        if not found.calls:
            raise BadSetting(("module",), f"'{path}' can be no engine, as {found.fault}.")
        if rank == len(found.calls):
            raise BadSetting(("module",), f"`run` calls '{path}' with no second signature. Remove this part.")
        return cls.of(path, module, found.calls[rank])

    @property
    def samples(self) -> list[Arrays]:
        return self._recorded.samples if self._recorded else []

    def dataset(self, data: Dataset) -> Dataset:
        """Return the recorded calls as samples."""
        recorded = self._recorded
        assert recorded
        inputs, limits = axes.of(recorded, data.settings.dims)

        def read() -> Iterator[Feed]:
            return (Feed(f"a call of '{self.described['module']}'", sample) for sample in recorded.samples)

        return replace(data, reader=read, inputs=inputs, limits=limits, call=self.described)

    def forward(self, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        """The module's own hooks stay in the application, around the engine."""
        given = [tensors[name] for name in self.described["inputs"]]
        args, kwargs = calls.Assembly(given, given[0].device).arguments(self._arguments)
        pieces, versions = calls.of_arguments(args, kwargs)[1], [tensor._version for tensor in given]
        form, outputs = calls.of_result(self.module.forward(*args, **kwargs), pieces)
        if [tensor._version for tensor in given] != versions:
            raise Unsupported("It writes into a tensor that it is given, and an engine would not.")
        if calls.in_float32(form) != self._result:
            raise Unsupported("The Python values or the layout of its result depend on the shapes or the precision.")
        return dict(zip(outputs.names(), outputs.tensors, strict=True))
