"""Call any module with a flat list of tensors, and get named tensors back."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.config.task_kinds import OUTPUTS
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Arrays
from pipeline.sources import common
from pipeline.sources.torch.assumptions import Audit
from pipeline.sources.torch.loading import LoadedModule
from pipeline.sources.torch.substitutes import Substituting


@contextmanager
def inference() -> Iterator[None]:
    """Run without gradients, and without attention's fast path: it zeroes padded positions, and no export does."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


def parameters(module: torch.nn.Module) -> tuple[list[str], bool]:
    """Return the names that `forward` takes, and whether it takes any other name too."""
    if isinstance(module, torch.jit.ScriptModule):
        return [argument.name for argument in module.forward.schema.arguments[1:]], False  # type: ignore[attr-defined]
    found = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return names, any(p.kind is p.VAR_KEYWORD for p in found)


def _takes_more(module: torch.nn.Module) -> bool:
    """Whether `forward` has *args."""
    scripted = isinstance(module, torch.jit.ScriptModule)
    return not scripted and any(
        p.kind is p.VAR_POSITIONAL for p in inspect.signature(module.forward).parameters.values()
    )


def _takes_a_list(module: torch.nn.Module, name: str) -> bool:
    """Whether a parameter is a list of tensors, as the images of torchvision's detectors are."""
    if isinstance(module, torch.jit.ScriptModule):
        types = {argument.name: argument.type for argument in module.forward.schema.arguments}  # type: ignore[attr-defined]
    else:
        types = {key: parameter.annotation for key, parameter in inspect.signature(module.forward).parameters.items()}
    return bool(re.fullmatch(r"(typing\.)?[Ll]ist\[(torch\.)?Tensor\]", str(types.get(name))))


class Flat(torch.nn.Module):
    """The reference and the export both go through this, so they call the model in the same way."""

    def __init__(
        self, loaded: LoadedModule, names: list[str], settings: SourceSettings, constants: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.training = False
        self.model = loaded.module
        self._arrange = loaded.arrange
        self._names = names
        self._keep = settings.outputs
        is_picked = not settings.outputs and locations.is_pretrained(settings.source)
        self._needed = OUTPUTS.get(str(settings.task), ()) if is_picked else ()
        taken, takes_any = parameters(loaded.module)
        self._constants, self._taken = dict(constants), taken
        self.audit: Audit | None = None  # set while TorchScript traces
        keywords = self._nested(dict.fromkeys([*names, *constants])).keys()
        self._by_keyword = keywords <= set(taken) or (takes_any and (not taken or taken[0] in keywords))
        self.lists = [name for name in names if _takes_a_list(loaded.module, name)]
        in_stated_order = len(names) == 1 or list(settings.inputs) == names
        misplaced = any(name in taken and taken.index(name) != index for index, name in enumerate(names))
        in_one_dict = len(keywords) > 1 and len(taken) == 1 and not _takes_more(loaded.module)
        if in_one_dict and not (self._arrange or self._by_keyword):
            self._arrange = lambda tensors: (({**tensors, **constants},), {})  # forward(batch: dict)
        if not (self._arrange or self._by_keyword or (in_stated_order and not misplaced)):
            # The order of a file's arrays is an accident, and a swap would be wrong in the reference too.
            raise BadSetting(
                ("inputs",),
                f"the data holds {', '.join(names)}, and forward takes ({', '.join(taken)}). Name the arrays after "
                "its parameters, or list them all under `inputs` in the order that it takes them.",
            )

    def _nested(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        """Make a dict again of each argument that was one, such as `options` from `options.scale`."""
        nested: dict[str, Any] = {}
        for name, value in flat.items():
            *path, last = name.split(".") if name.partition(".")[0] in self._taken else [name]
            functools.reduce(lambda inner, key: inner.setdefault(key, {}), path, nested)[last] = value
        return nested

    def run(self, feed: Arrays, numbers: Collection[str] = ()) -> Arrays:
        """The inputs in `numbers` are passed as Python numbers, as the user passes them."""
        given: list[Any] = [
            t.item() if n in numbers else t for n, t in zip(self._names, self.tensors(feed), strict=True)
        ]
        with inference():
            outputs = self.named(*given)
        return {name: np.array(tensor.detach().numpy()) for name, tensor in outputs.items()}

    def tensors(self, feed: Arrays) -> tuple[torch.Tensor, ...]:
        """Copy a feed, since a model may write to its inputs."""
        return tuple(torch.from_numpy(np.array(feed[name])) for name in self._names)

    def named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        by_name: dict[str, Any] = dict(zip(self._names, tensors, strict=True))
        by_name |= {name: list(by_name[name]) for name in self.lists}
        if self._arrange:
            args, kwargs = self._arrange(by_name)
        else:
            args, kwargs = (
                ((), by_name | self._constants) if self._by_keyword else (tuple(by_name.values()), self._constants)
            )
            kwargs = self._nested(kwargs)
        result = self.model(*args, **kwargs)
        found = common.named_outputs(result, lambda value: isinstance(value, torch.Tensor), self._keep, self._names)
        return (
            {name: found[name] for name in self._needed} if self._needed and found.keys() >= {*self._needed} else found
        )

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Exporters call this. The reference calls `named`, and so has no substitutes."""
        with Substituting(), self.audit.of(tensors) if self.audit else nullcontext():
            outputs = tuple(self.named(*tensors).values())
        if self.audit:
            self.audit.read(outputs)
        return outputs

    def train(self, mode: bool = True) -> Flat:
        """Stay in evaluation mode, whatever an exporter sets. A .pt2 module would raise if it were asked."""
        return self
