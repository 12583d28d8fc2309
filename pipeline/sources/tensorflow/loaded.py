"""What every kind of TensorFlow source is brought to, and the helpers for that."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pipeline.data.interface import Declared, Interface
from pipeline.data.pixels import TO_NHWC
from pipeline.errors import BadSetting, suggest
from pipeline.runtime.manifest import Arrays

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class LoadedGraph:
    call: Callable[[dict[str, Any]], Any]
    inputs: list[Declared] | None
    variables: Callable[[], Any]  # what a SavedModel must track to hold the weights, once the model has run


def declared(name: str, spec: Any) -> Declared:
    shape = None if getattr(spec.shape, "rank", 0) is None else tuple(spec.shape)
    return Declared(name, getattr(spec.dtype, "name", spec.dtype), shape)


def chosen_signature(available: Iterable[str], wanted: str | None) -> str:
    names = list(available)
    if wanted is None and (len(names) == 1 or DEFAULT_SIGNATURE in names):
        return DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in names else names[0]
    if wanted not in names:
        problem = f"the model has no signature '{wanted or DEFAULT_SIGNATURE}'. {suggest(wanted or '', names)}"
        raise BadSetting(("signature",), problem if names else f"{problem} Save it with `signatures=`.")
    return str(wanted)


def in_own_layout(feed: Arrays, interface: Interface) -> Arrays:
    """Turn the inputs that the engine takes as NCHW back into what the model takes."""
    return {name: array.transpose(TO_NHWC) if name in interface.nhwc else array for name, array in feed.items()}


def refuse_state(names: list[str]) -> None:
    if names:
        raise BadSetting(
            ("state",),
            f"the model is stateful, in {', '.join(names)}, and an engine keeps no state between calls. Give "
            "the layer `initial_state` and `return_state=True` in place of `stateful=True`, and name the pair here.",
        )
