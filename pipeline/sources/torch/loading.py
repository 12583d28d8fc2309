"""Get a module, on the CPU and in evaluation mode, from each kind of PyTorch source."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils import _pytree

from pipeline import tasks
from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.console import say
from pipeline.data.interface import Declared
from pipeline.errors import BadSetting
from pipeline.sources import common
from pipeline.sources.torch import is_torchscript, is_ultralytics
from pipeline.user import code

Arguments = tuple[Sequence[Any], dict[str, Any]]


@dataclass(frozen=True)
class LoadedModule:
    module: torch.nn.Module
    inputs: list[Declared] | None = None
    arrange: Callable[[dict[str, torch.Tensor]], Arguments] | None = None  # where the model fixes how it is called


def load(settings: SourceSettings) -> LoadedModule:
    if locations.function(settings.source):
        module = code.call(settings.source, settings.args)
    elif locations.is_pretrained(settings.source) or (
        settings.task == "detection" and is_ultralytics(Path(settings.source))
    ):
        module, inputs = tasks.named(settings.task).model(settings)
        return LoadedModule(_for_inference(module), inputs)
    else:
        path = common.model_path(settings)
        if path.suffix == ".pt2":
            with code.blaming(f"Loading {path}", "A .pt2 file may need the PyTorch version that wrote it."):
                return _from_export(torch.export.load(path))
        module = _from_script(path)
    return LoadedModule(_for_inference(_unwrapped(module)))


def adopt(model: Any) -> LoadedModule:
    """Work on a copy, so that the caller's model keeps its mode, device, dtype and buffers."""
    if isinstance(model, torch.export.ExportedProgram):
        loaded = _from_export(model)
        return replace(loaded, module=_copy_on_cpu(loaded.module))
    return LoadedModule(_for_inference(_copy_on_cpu(_unwrapped(model))))


def _copy_on_cpu(module: torch.nn.Module) -> torch.nn.Module:
    """deepcopy alone would also copy gradients and take GPU memory, and it refuses tensors with a history."""
    attributes = (value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value))
    copies: dict[int, Any] = {}
    for tensor in (*module.parameters(), *module.buffers(), *attributes):
        if not torch.nn.parameter.is_lazy(tensor):
            plain = tensor.detach().to("cpu", copy=True)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            copies[id(tensor)] = torch.nn.Parameter(plain, tensor.requires_grad) if is_parameter else plain
    advice = "Remove the attribute that cannot be copied, or pass 'file.py:function' that builds the model."
    with code.blaming("Copying the model", advice):
        return copy.deepcopy(module, copies)


def _unwrapped(module: Any) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise BadSetting(("source",), f"it returned a {type(module).__name__}. Return a torch.nn.Module.")
    parallel = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
    while isinstance(module, parallel) or hasattr(module, "_orig_mod"):
        module = module.module if isinstance(module, parallel) else module._orig_mod
    return cast(torch.nn.Module, module)


def _for_inference(module: torch.nn.Module) -> torch.nn.Module:
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in module.parameters()):
        say("The model's half-precision weights are cast to float32. An engine's `precision` converts them again.")
        module = module.float()
    prepared: torch.nn.Module = module.cpu()
    prepared.eval()
    return prepared


def _from_script(path: Path) -> Any:
    if not is_torchscript(path):
        raise BadSetting(
            ("source",),
            f"{path} is neither TorchScript nor a .pt2 export, and a checkpoint holds no architecture. Point "
            f"`source` at a function that builds the model (file.py:build), and add `weights: {path}`.",
        )
    with code.blaming(f"Loading {path}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.load(path, map_location="cpu")  # type: ignore[no-untyped-call]


def _from_export(program: torch.export.ExportedProgram) -> LoadedModule:
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    specs: list[Any] = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    inputs = [_declared(s.name, example) for s in specs if isinstance(example := examples[s.name], torch.Tensor)]

    def arrange(tensors: dict[str, torch.Tensor]) -> Arguments:
        flat = [spec.value if hasattr(spec, "value") else tensors[spec.name] for spec in specs]
        arguments: Arguments = _pytree.tree_unflatten(flat, program.call_spec.in_spec)
        return arguments

    return LoadedModule(program.module(), inputs, arrange)


def _declared(name: str, example: torch.Tensor) -> Declared:
    shape = tuple(size if type(size) is int else None for size in example.shape)
    return Declared(name, str(example.dtype).removeprefix("torch."), shape)
