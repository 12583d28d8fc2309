"""The settings of the precision stage."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from pipeline.config.fields import Count, Names, Positive, Section, Share, listed, shorthand, spelled

_SPELLINGS = spelled(float32="fp32", float="fp32", float16="fp16", half="fp16", bfloat16="bf16", float8="fp8")
Precision = Annotated[Literal["fp32", "fp16", "bf16", "int8", "fp8"], _SPELLINGS]
QUANTIZED = ("int8", "fp8")
_Repair = Literal["cpu", "engine", "auto", False]


def _repair(value: Any) -> Any:
    return (
        {"off": False, "no": False, "false": False}.get(value.lower(), value.lower())
        if isinstance(value, str)
        else value
    )


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"'{text}' is no regular expression ({error}). For any text write .* and not *.") from None
    return text


class Pins(Section):
    """Nodes of the simplified graph that stay in fp32."""

    nodes: Names = ()
    patterns: Annotated[tuple[Annotated[str, AfterValidator(_pattern)], ...], listed(str)] = ()
    """Regular expressions, each found anywhere in a node's name."""
    op_types: Names = ()


class Calibration(Section):
    """The samples that calibration and repair may see. The others are held out for validation."""

    method: Annotated[Literal["auto", "max", "entropy"], spelled(minmax="max")] = "auto"
    """`auto` smooths a transformer and chooses each range by its result. For other graphs it is `max`."""
    share: Annotated[Positive, Field(lt=1)] = 0.5
    max_samples: Count = 256


class Search(Section):
    """How repair looks for the nodes to keep in higher precision."""

    aim: Annotated[Positive, Field(le=1)] = 0.8
    """The share of the tolerance to stay within, which leaves room for unseen samples."""
    min_share: Share = 0.5
    """The least share of the FLOPs that repair leaves in low precision."""
    time_limit: Positive = 180
    """In seconds."""


class PrecisionSettings(Section):
    precision: Precision = "fp32"
    repair: Annotated[_Repair, shorthand(_repair, _Repair)] = "auto"
    """Keep nodes in higher precision to meet the tolerance, scoring graphs on the `cpu`, each real `engine`, or the
    first, and then the second if the engine fails on a GPU (`auto`)."""
    io: Annotated[Literal["fp32", "fp16"], _SPELLINGS] = "fp32"
    """`fp16` makes the float inputs and outputs fp16 too."""
    keep_fp32: Pins = Pins()
    calibration: Calibration = Calibration()
    search: Search = Search()

    @property
    def repairs_engines(self) -> bool:
        """Whether repair needs a GPU, to build and run an engine for each trial."""
        return self.repair == "engine" and self.precision != "fp32"
