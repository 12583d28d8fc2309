"""Load weights strictly, from the files that training leaves, and run no code in them unless told to."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.errors import TRUST_CODE, BadSetting, require, summary
from pipeline.files import refuse_lfs_pointer
from pipeline.runtime.manifest import Arrays

_NESTED_UNDER = ("state_dict", "model", "model_state_dict")
# What DataParallel and torch.compile add to each key; and then, also what a Lightning module adds.
_WRAPPERS = (r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.", r"^((module|_orig_mod|model|net)\.)+|(?<=\.)_orig_mod\.")
# Plain data that checkpoints hold beside the weights: the command line, and a score from NumPy.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


def load_into(module: torch.nn.Module, path: Path, trust_code: bool = False) -> None:
    expected = module.state_dict()
    stored = read(path, trust_code)
    forms = [stored, *({re.sub(pattern, "", key): value for key, value in stored.items()} for pattern in _WRAPPERS)]
    state = max((form for form in forms if len(form) == len(stored)), key=lambda form: len(form.keys() & expected))
    # safetensors stores tied weights once.
    shared = {_identity(expected[key]): state[key] for key in state if _identity(expected.get(key))}
    state = {**{key: shared[_identity(t)] for key, t in expected.items() if _identity(t) in shared}, **state}
    faults = {
        "missing": [key for key in expected if key not in state and not key.endswith("num_batches_tracked")],
        "not in the model": [key for key in state if key not in expected],
        "of another shape": [
            f"{key} {list(state[key].shape)} for {list(tensor.shape)}"
            for key, tensor in expected.items()
            if key in state and _identity(tensor) and tensor.shape != state[key].shape
        ],
    }
    if any(faults.values()):
        listed = "".join(f"\n  {len(keys)} {what}: {', '.join(keys[:4])}" for what, keys in faults.items() if keys)
        raise BadSetting(
            ("weights",), f"{path} does not fit the model:{listed}\nCheck `args`, and that it is the right file."
        )
    module.load_state_dict({**expected, **state}, strict=True)


def read(path: Path, trust_code: bool = False) -> dict[str, Any]:
    return _state(_read(path, trust_code), path)


def _identity(tensor: Any) -> tuple[Any, ...] | None:
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor) or not tensor.numel():
        return None
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _read(path: Path, trust_code: bool) -> Any:
    refuse_lfs_pointer(path)
    try:
        if path.suffix == ".safetensors":
            return require("safetensors.torch", extra="torch").load_file(path)
        with torch.serialization.safe_globals(_HARMLESS), path.open("rb") as file:
            return torch.load(path, map_location="cpu", weights_only=not trust_code, mmap=file.read(2) == b"PK")
    except pickle.UnpicklingError as error:
        kind = re.search(r"GLOBAL (\S+)", str(error))
        raise BadSetting(
            ("weights",),
            f"{path} holds {f'a {kind[1]}' if kind else 'something other than tensors'}, and unpickling that could "
            f"run code. {TRUST_CODE} Or save the weights alone:\n"
            f"  model = torch.load({str(path)!r}, weights_only=False)\n"
            "  torch.save(model.state_dict(), 'weights.pt')",
        ) from None
    except Exception as error:
        raise BadSetting(("weights",), f"{path} cannot be read ({summary(error, 1)}). Is the file whole?") from None


def _state(stored: Any, path: Path) -> dict[str, Any]:
    if isinstance(stored, torch.nn.Module):
        return dict(stored.state_dict())
    if isinstance(stored, Mapping):
        for key in _NESTED_UNDER:
            if isinstance(stored.get(key), Mapping | torch.nn.Module):
                return _state(stored[key], path)
        if any(isinstance(value, torch.Tensor) for value in stored.values()) or not stored:
            return {str(key): value for key, value in stored.items()}
    holds = f"the keys {', '.join(map(str, stored))}" if isinstance(stored, Mapping) else f"a {type(stored).__name__}"
    raise BadSetting(
        ("weights",), f"{path} holds {holds}. Save a state dict, alone or under one of: {', '.join(_NESTED_UNDER)}."
    )


def refuse_missing(module: torch.nn.Module, outputs: Arrays) -> None:
    """A weight that a hub model's files lack is NaN. That is harmless where only training reads it."""
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values()):
        tensors = (*module.named_parameters(), *module.named_buffers())
        if missing := [name for name, tensor in tensors if tensor.numel() and tensor.isnan().all()]:
            problem = f"it lacks {len(missing)} weights that its outputs need, such as '{missing[0]}'."
            advice = "Keep only the `outputs` that do without them, or load it in a function, with the class that fits."
            raise BadSetting(("source",), f"{problem} {advice}")
