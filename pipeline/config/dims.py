"""The `dims` setting: the sizes that each dynamic axis may take."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from pipeline.config.fields import Count, Integer, Section, listed, shorthand

_Size = Annotated[Integer, Field(ge=0)]
_TERM = r"(\d+\s*\*\s*)?[^\W\d][\w.]*"
_SUM = re.compile(rf"\s*(\d+\s*\+\s*)?{_TERM}(\s*\+\s*{_TERM}|\s*[+-]\s*\d+)*\s*")


class Dim(Section):
    """The sizes of a dynamic axis. What is left out comes from the data."""

    min: _Size | None = None
    opt: Annotated[tuple[_Size, ...], listed(int)] = ()
    """The sizes to tune for. Each gets an optimization profile of its own."""
    max: _Size | None = None
    step: Count | None = None
    """Sizes are min, min + step, and so on."""
    equals: str | None = None
    """A sum of other axes and numbers, such as `past + seq`, in place of sizes."""

    @model_serializer(mode="wrap")
    def _as_stored(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Keys that users have committed have no `equals`, and must stay equal."""
        return {key: value for key, value in serialize(self).items() if key != "equals" or value}

    @property
    def given(self) -> list[int]:
        """The sizes that are stated, `min` first."""
        return [size for size in (self.min, *self.opt, self.max) if size is not None]

    @model_validator(mode="after")
    def _check(self) -> Dim:
        if self.equals is not None and not _SUM.fullmatch(self.equals):
            raise ValueError(f"expected sizes, or a sum such as `past + seq` or `2 * half - 1`, not '{self.equals}'.")
        if self.equals and (self.given or self.step):
            raise ValueError(f"this axis equals {self.equals}, which sets its sizes. Give those of its terms instead.")
        if self.min and self.max is not None and self.min > self.max:
            raise ValueError(f"min {self.min} is above max {self.max}. Swap or correct them.")
        for size in self.opt:
            if not self._within(size):
                raise ValueError(f"opt {size} is outside min {self._least} and max {self.max}. Change one of them.")
        for size in filter(None, (*self.opt, self.max)):
            if not self._on_step(size):
                raise ValueError(
                    f"{size} is not min {self.min} plus a multiple of step {self.step}. Change one of them."
                )
        return self

    @property
    def _least(self) -> int:
        return 1 if self.min is None else self.min

    def _within(self, size: int) -> bool:
        return self._least <= size <= (size if self.max is None else self.max)

    def _on_step(self, size: int) -> bool:
        return not (self.min is not None and self.step and (size - self.min) % self.step)

    def over(self, base: Dim) -> Dim:
        """Fill the gaps from `base`. Its `opt` sizes stay where they are still in range."""
        if self.equals:
            return self
        least = base.min if self.min is None else self.min
        most = base.max if self.max is None else self.max
        merged = Dim(min=least, opt=self.opt, max=most, step=self.step or base.step, equals=base.equals)
        inherited = tuple(size for size in base.opt if merged._within(size) and merged._on_step(size))
        return merged.model_copy(update={"opt": self.opt or inherited})


def _short(value: Any) -> Any:
    if isinstance(value, str) and not value.strip().isdecimal():
        return {"equals": value}
    return {"min": value, "opt": value, "max": value} if isinstance(value, int | str) else value


Dims = dict[str, Annotated[Dim, shorthand(_short, int | str | Dim)]]


def overridden(base: Mapping[str, Dim], overrides: Mapping[str, Dim]) -> dict[str, Dim]:
    return {**base, **{name: dim.over(base.get(name, Dim())) for name, dim in overrides.items()}}


def sums(dims: Mapping[str, Dim]) -> dict[str, Dim]:
    return {axis: dim for axis, dim in dims.items() if dim.equals}
