"""The `dims` setting: the sizes that each dynamic axis may take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import model_validator

from pipeline.config.fields import Count, Section, listed, shorthand


class Dim(Section):
    """The sizes of a dynamic axis. What is left out comes from the data."""

    min: Count | None = None
    opt: Annotated[tuple[Count, ...], listed(int)] = ()
    """The sizes to tune for. Each gets an optimization profile of its own."""
    max: Count | None = None
    step: Count | None = None
    """Sizes are min, min + step, and so on."""

    @model_validator(mode="after")
    def _check(self) -> Dim:
        if self.min and self.max and self.min > self.max:
            raise ValueError(f"min {self.min} is above max {self.max}. Swap or correct them.")
        for size in self.opt:
            if not self._within(size):
                raise ValueError(f"opt {size} is outside min {self.min or 1} and max {self.max}. Change one of them.")
        for size in filter(None, (*self.opt, self.max)):
            if not self._on_step(size):
                raise ValueError(
                    f"{size} is not min {self.min} plus a multiple of step {self.step}. Change one of them."
                )
        return self

    def _within(self, size: int) -> bool:
        return (self.min or 1) <= size <= (self.max or size)

    def _on_step(self, size: int) -> bool:
        return not (self.min and self.step and (size - self.min) % self.step)

    def over(self, base: Dim) -> Dim:
        """Fill the gaps from `base`. Its `opt` sizes stay where they are still in range."""
        merged = Dim(min=self.min or base.min, opt=self.opt, max=self.max or base.max, step=self.step or base.step)
        inherited = tuple(size for size in base.opt if merged._within(size) and merged._on_step(size))
        return merged.model_copy(update={"opt": self.opt or inherited})


def _fixed(value: Any) -> Any:
    return {"min": value, "opt": value, "max": value} if isinstance(value, int) else value


Dims = dict[str, Annotated[Dim, shorthand(_fixed, int | Dim)]]


def overridden(base: Mapping[str, Dim], overrides: Mapping[str, Dim]) -> dict[str, Dim]:
    return {**base, **{name: dim.over(base.get(name, Dim())) for name, dim in overrides.items()}}
