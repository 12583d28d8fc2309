"""Get a module, on the CPU and in evaluation mode, from each kind of PyTorch source."""

from __future__ import annotations

import contextlib
import copy
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils import _pytree

from pipeline import tasks
from pipeline.apps import modules
from pipeline.apps.part import Part
from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.console import say
from pipeline.data.interface import Declared
from pipeline.errors import BadSetting
from pipeline.sources import common
from pipeline.sources.torch import is_torchscript, weights
from pipeline.user import code

Arguments = tuple[Sequence[Any], dict[str, Any]]


@dataclass(frozen=True)
class LoadedModule:
    module: torch.nn.Module
    inputs: list[Declared] | None = None
    arrange: Callable[[dict[str, torch.Tensor]], Arguments] | None = None  # where the model fixes how it is called
    original: torch.nn.Module | None = None  # the user's own, of which `module` is a copy


def load(settings: SourceSettings, call: dict[str, Any] | None = None) -> LoadedModule:
    """With the `call` that was recorded before, an application need not run again."""
    if not (settings.run and settings.module):
        return _for_inference(_as_stored(settings), settings)
    app = code.call(settings.source, settings.args)
    if call:
        part = Part(modules.at(modules.every(app), call["module"]), call)
    else:
        part = Part.recorded_in(app, code.load(settings.run), settings.module, settings.except_inside)
    return _for_inference(LoadedModule(part), settings)


def _as_stored(settings: SourceSettings) -> LoadedModule:
    if locations.function(settings.source):
        return LoadedModule(_unwrapped(code.call(settings.source, settings.args)))
    path = Path(settings.source)
    if locations.is_pretrained(settings.source) or (settings.task == "detection" and locations.is_ultralytics(path)):
        return LoadedModule(*tasks.named(settings.task).model(settings))
    if (path := common.model_path(settings)).suffix == ".pt2":
        with code.blaming(f"Loading {path}", "A .pt2 file may need the PyTorch version that wrote it."):
            return _from_export(torch.export.load(path))
    return LoadedModule(_from_script(path))


def adopt(model: Any, settings: SourceSettings) -> LoadedModule:
    """Work on a copy, so that the caller's model keeps its mode, device, dtype and buffers."""
    is_a_program = isinstance(model, torch.export.ExportedProgram)
    loaded = _from_export(model) if is_a_program else LoadedModule(_unwrapped(model))
    is_lazy = any(map(torch.nn.parameter.is_lazy, loaded.module.parameters()))  # a call would initialise it
    is_code = not (is_a_program or is_lazy or settings.weights or isinstance(loaded.module, torch.jit.ScriptModule))
    copied = replace(loaded, module=_copy_on_cpu(loaded.module), original=loaded.module if is_code else None)
    return _for_inference(copied, settings)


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
        copied = copy.deepcopy(module, copies)
    for part in () if isinstance(copied, torch.jit.ScriptModule) else copied.modules():
        tables: list[dict[Any, Any]] = [vars(part), part._forward_hooks, part._forward_pre_hooks]
        for table in tables:
            table.update({key: _rebound(f, copies) for key, f in table.items() if isinstance(f, types.FunctionType)})
    return copied


def _rebound(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    """deepcopy leaves a function as it is, so a hook that closes over the model would write to the original."""

    def of_the_copy(cell: Any) -> Any:
        with contextlib.suppress(KeyError, ValueError):  # it is no part of the model, or has no value
            return types.CellType(copies[id(cell.cell_contents)])
        return cell

    cells = tuple(map(of_the_copy, function.__closure__ or ()))
    new = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    new.__kwdefaults__ = function.__kwdefaults__
    vars(new).update(vars(function))
    return new


def _unwrapped(module: Any) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise BadSetting(("source",), f"it returned a {type(module).__name__}. Return a torch.nn.Module.")
    parallel = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
    while isinstance(module, parallel) or hasattr(module, "_orig_mod"):
        module = module.module if isinstance(module, parallel) else module._orig_mod
    return cast(torch.nn.Module, module)


def _for_inference(loaded: LoadedModule, settings: SourceSettings) -> LoadedModule:
    """The weights come before `eval()`, in which an adapter may fold itself in."""
    module, is_a_program = loaded.module, loaded.arrange is not None
    if not is_a_program and any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in module.parameters()):
        say("The model's half-precision weights are cast to float32. An engine's `precision` converts them again.")
        module.float()
    if settings.weights:
        weights.load_into(module, Path(settings.weights), settings.trust_code)
    if not is_a_program:
        module.cpu().eval()
    return loaded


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
