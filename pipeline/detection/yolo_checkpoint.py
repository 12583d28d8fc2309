"""Load a checkpoint of Ultralytics without running any code that the file chooses.

The file holds whole modules. Allowing their classes is not enough, since a pickle may call a class, and
`DetectionModel` passes its configuration to `eval`. So the file gets stand-ins, which only make empty objects.
"""

from __future__ import annotations

import importlib
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.errors import TRUST_CODE, BadSetting

_LAYERS = ("torch.nn.modules.", "ultralytics.nn.modules.", "ultralytics.nn.tasks.")
_FOR_TRAINING = ("ultralytics.utils.", "ultralytics.yolo.utils.", "pathlib.")
_RENAMED = {
    "ultralytics.nn.modules.block.Silence": "torch.nn.modules.linear.Identity",
    "ultralytics.nn.tasks.YOLOv10DetectionModel": "ultralytics.nn.tasks.DetectionModel",
}
_NUMBERS: list[Any] = [
    *((np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


class _Unused:
    """In place of the loss and the arguments of training."""

    def __init__(self, *_: object) -> None:
        pass


class _StandIn:
    real: type[torch.nn.Module]

    def __new__(cls, *_: object) -> Any:
        return object.__new__(cls.real)


def _forward_of(owner: object, name: str) -> object:
    """A fused layer holds one of its own methods, which a pickle fetches with `getattr`."""
    owner = owner.real if isinstance(owner, type) and issubclass(owner, _StandIn) else owner
    kind = owner if isinstance(owner, type) else type(owner)
    if not (issubclass(kind, torch.nn.Module) and name in ("forward", "forward_fuse")):
        raise pickle.UnpicklingError(f"it asks for the attribute {name!r}")
    return getattr(owner, name)


def _allowed(name: str) -> list[tuple[Any, str]]:
    if name == "builtins.getattr":
        return [(_forward_of, name)]
    if name.startswith(_FOR_TRAINING):
        return [(_Unused, name)]
    module, _, member = _RENAMED.get(name, name).rpartition(".")
    try:
        real = getattr(importlib.import_module(module), member) if f"{module}.".startswith(_LAYERS) else None
    except (ImportError, AttributeError):
        return []
    if not (isinstance(real, type) and issubclass(real, torch.nn.Module) and f"{real.__module__}.".startswith(_LAYERS)):
        return []
    # PyTorch fills in only objects of allowed classes. No pickle can spell a name with a line break.
    return [(type(member, (_StandIn,), {"real": real}), name), (real, f"{name}\n")]


def network(path: Path) -> torch.nn.Module:
    with torch.serialization.safe_globals(_NUMBERS):
        allowed = {name: _allowed(name) for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)}
        if unknown := sorted(name for name, entries in allowed.items() if not entries):
            raise _refusal(path, f"it holds a {unknown[0]}")
        try:
            with torch.serialization.safe_globals([entry for entries in allowed.values() for entry in entries]):
                stored = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise _refusal(path, "it holds more than layers and their weights") from None
    found = stored.get("ema") or stored.get("model") if isinstance(stored, dict) else stored
    if not isinstance(found, torch.nn.Module):
        raise BadSetting(("source",), f"{path} holds no model under `model` or `ema`. Save it with Ultralytics.")
    if isinstance(stored, dict) and stored.get("modelopt"):
        raise _refusal(path, "it holds the quantizers of its training")
    return found


def _refusal(path: Path, cause: str) -> BadSetting:
    return BadSetting(("source",), f"loading {path} could run code, as {cause}. {TRUST_CODE}")
