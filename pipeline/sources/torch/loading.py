"""Get a module, on the CPU and in evaluation mode, from each kind of PyTorch source."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree

from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.console import say
from pipeline.data.interface import Declared
from pipeline.errors import BadSetting, require
from pipeline.sources import base
from pipeline.user import code

Arguments = tuple[Sequence[Any], dict[str, Any]]


@dataclass(frozen=True)
class Loaded:
    module: torch.nn.Module
    inputs: list[Declared] | None = None
    arrange: Callable[[dict[str, torch.Tensor]], Arguments] | None = None  # where the model fixes how it is called


def load(settings: SourceSettings) -> Loaded:
    torch.set_num_threads(1)  # weights that the function trains depend on the thread count
    torch.backends.mha.set_fastpath_enabled(False)  # it zeroes padded positions, and no export does
    base.seed()
    torch.manual_seed(0)
    hub = locations.hub_model(settings.source)
    if locations.function(settings.source):
        module = code.call(settings.source, settings.args)
    elif hub and not hub.file:
        module = _from_hub(hub.repo, settings)
    else:
        path = base.model_path(settings)
        if path.suffix == ".pt2":
            return _from_export(path)
        module = _from_script(path)
    return Loaded(_for_inference(module))


def _for_inference(module: Any) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise BadSetting(("source",), f"it returned a {type(module).__name__}. Return a torch.nn.Module.")
    while isinstance(module, torch.nn.DataParallel) or hasattr(module, "_orig_mod"):
        module = module.module if isinstance(module, torch.nn.DataParallel) else module._orig_mod
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in module.parameters()):
        say("The model's half-precision weights are widened to float32. An engine's `precision` lowers them again.")
        module = module.float()
    prepared: torch.nn.Module = module.cpu()
    prepared.eval()
    return prepared


def _from_hub(repo: str, settings: SourceSettings) -> Any:
    transformers = require("transformers", extra="hub")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    if not isinstance(settings.args, dict):
        raise BadSetting(("args",), "a hub model takes named arguments, which go to from_pretrained.")
    with code.blaming(f"Loading {repo} from the hub", "Check the name, the revision and the network."):
        config = transformers.AutoConfig.from_pretrained(repo, revision=settings.revision, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        module, report = kind.from_pretrained(
            repo, revision=settings.revision, output_loading_info=True, **settings.args
        )
    if missing := sorted(report["missing_keys"]):
        problem = (
            f"{repo} lacks {len(missing)} weights of {kind.__name__}, such as '{missing[0]}', which would be random."
        )
        raise BadSetting(("source",), f"{problem} Load it in a function, with the class that fits.")
    return module


def is_torchscript(path: Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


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


def _from_export(path: Path) -> Loaded:
    with code.blaming(f"Loading {path}", "A .pt2 file may need the PyTorch version that wrote it."):
        program = torch.export.load(path)
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    specs: list[Any] = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    inputs = [_declared(s.name, example) for s in specs if isinstance(example := examples[s.name], torch.Tensor)]

    def arrange(tensors: dict[str, torch.Tensor]) -> Arguments:
        flat = [spec.value if hasattr(spec, "value") else tensors[spec.name] for spec in specs]
        arguments: Arguments = _pytree.tree_unflatten(flat, program.call_spec.in_spec)
        return arguments

    return Loaded(program.module(), inputs, arrange)


def _declared(name: str, example: torch.Tensor) -> Declared:
    shape = tuple(size if type(size) is int else None for size in example.shape)
    return Declared(name, str(example.dtype).removeprefix("torch."), shape)
