"""Helpers that the frameworks share: finding a model's file, and naming its outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.errors import BadSetting, PipelineError, require, suggest
from pipeline.files import refuse_lfs_pointer
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.user import code


def model_path(settings: SourceSettings) -> Path:
    """Return the source's file or folder, fetching it if it is on the hub."""
    hub = locations.hub_model(settings.source)
    if not hub:
        refuse_lfs_pointer(path := Path(settings.source))
        return path
    return hub_file(settings, str(hub.file))


def hub_file(settings: SourceSettings, file: str) -> Path:
    hub = locations.hub_model(settings.source)
    assert hub
    client = require("huggingface_hub", extra="hub")
    with code.blaming(f"Fetching {file} of {hub.repo}", "Check the name, the revision and the network."):
        return Path(client.hf_hub_download(hub.repo, file, revision=settings.revision))


def named_outputs(
    result: Any, is_tensor: Callable[[Any], bool], keep: Sequence[str], inputs: Sequence[str]
) -> dict[str, Any]:
    """Name the tensors in whatever a model returns, and keep those asked for."""
    leaves = dict(_leaves(result, is_tensor, ""))
    found = {name: value for name, value in leaves.items() if is_tensor(value)}
    others = [name for name in leaves if name not in found]
    if found and others and not keep:
        problem = f"the model's result '{others[0]}' is a {type(leaves[others[0]]).__name__}, and an engine gives only"
        raise BadSetting(("outputs",), f"{problem} tensors. Return it as one, or list here the outputs to keep.")
    if not found:
        raise PipelineError(f"The model returned a {type(result).__name__} with no tensor in it. Return tensors.")
    if is_tensor(result) or (isinstance(result, tuple | list) and not hasattr(result, "_fields")):
        found = {f"output_{name}" if name else "output": tensor for name, tensor in found.items()}
        if len(set(keep)) == len(found) and not set(keep) & set(found):
            found = dict(zip(keep, found.values(), strict=True))
    found = {name: found[name] for name in kept(list(found), keep)}
    return {f"{name}_out" if name in inputs else name: tensor for name, tensor in found.items()}


def may_be_one_per_sample(outputs: Sequence[Tensor], rows: int) -> bool:
    """Whether `named_outputs` has named these after a list with as many results as the batch has samples."""
    return outputs[-1].name.split(".")[0] == f"output_{rows - 1}"


def _leaves(value: Any, is_tensor: Callable[[Any], bool], path: str) -> Iterator[tuple[str, Any]]:
    """Yield the tensors, and whatever holds none. A KV cache of Transformers is the model's state, and no result."""
    if value is None or any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__):
        return
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif not is_tensor(value) and not isinstance(value, Mapping) and hasattr(value, "__dict__"):  # as a distribution
        value = {name: item for name, item in vars(value).items() if is_tensor(item) and name[0] != "_"} or value
    if not isinstance(value, Mapping | tuple | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _leaves(item, is_tensor, f"{path}.{key}" if path else str(key))


def kept(available: Sequence[str], keep: Sequence[str]) -> list[str]:
    for name in keep:
        if name not in available:
            raise BadSetting(("outputs",), f"the model has no output '{name}'. {suggest(name, available)}")
    return list(dict.fromkeys(keep or available))


def described(outputs: Arrays) -> list[Tensor]:
    return [Tensor(name, array.dtype.name, (-1,) * array.ndim) for name, array in outputs.items()]
