"""The `validate` setting: an engine's tolerances."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError, WrapValidator, model_validator

from pipeline.config.fields import FilePath, FunctionName, Integer, Names, Number, Positive, Section, Share, listed

# fp32 engines multiply in TF32, which keeps as many digits as fp16 does; fp16 also rounds every stored value.
DEFAULT_MAX_ERROR = {"fp32": 0.005, "fp16": 0.02, "bf16": 0.1, "int8": 0.15, "fp8": 0.15}
SMALL_VALUES_FACTOR = 10
DEFAULT_VARIATION_ERROR = 0.5
DEFAULT_ACCURACY_DROP = 0.01
OTHERS = "*"
COCO = "pipeline.detection.coco:mean_average_precision"


def _by_form(value: Any, handler: Any) -> Any:
    """Report the fault of the form that was written, and not of the union's first member."""
    try:
        return handler(value)
    except ValidationError:
        form: Any = dict[str, Positive] if isinstance(value, dict) else Positive
        return TypeAdapter(form, config=Section.model_config).validate_python(value)


def metric_named(value: Any) -> Any:
    """The last of these names is in the plans and metrics of release 0.2."""
    return COCO if str(value).lower() in ("coco", "map", "pipeline.checks.coco:mean_average_precision") else value


class Tolerances(Section):
    """How far an engine may be from the source model."""

    max_error: Annotated[Positive | dict[str, Positive] | None, WrapValidator(_by_form)] = None
    """Bounds |out - ref| / |ref| on the worst sample: of every output, or by output, with '*' for the others."""
    max_small_error: Positive | Literal[False] | None = None
    """Bounds the error of channels that are much smaller than the rest of their output."""
    max_variation_error: Positive | Literal[False] | None = None
    """Bounds the error against how much an output, or one of its channels, varies over the samples."""
    min_cosine: Annotated[Positive, Field(le=1)] | None = None
    min_agreement: Share | None = None
    """The least share of top-1 classes that equal the source model's."""
    max_accuracy_drop: Share | None = None
    """How far top-1 accuracy against the labels may fall. 0.01 is one point."""
    min_accuracy: Share | None = None
    """The least top-1 accuracy against the labels, or the least `metric`, whatever the source model's is."""
    top1_outputs: Names = ()
    """The outputs that hold class scores or indices, for those three."""
    top1_axis: Integer = -1
    compare: FunctionName | None = None
    """`file.py:function` that replaces the error and shape checks."""
    compare_args: dict[str, JsonValue] = Field(default_factory=dict)
    metric: Annotated[FunctionName, BeforeValidator(metric_named)] | None = None
    """`coco` for mAP, or a `file.py:function` that scores the held-out set against its labels. Higher is better."""
    metric_args: dict[str, JsonValue] = Field(default_factory=dict)
    max_metric_drop: Annotated[Number, Field(ge=0)] | None = None
    """How far `metric` may fall below the source model's. By default 0.01."""
    deps: Annotated[tuple[FilePath, ...], listed(str)] = ()
    """Other files and folders that the functions read."""

    @model_validator(mode="after")
    def _check(self) -> Tolerances:
        if self.compare_args and not self.compare:
            raise ValueError("compare_args has no function to go to. Add `compare`, or remove it.")
        if (self.metric_args or self.max_metric_drop is not None) and not self.metric:
            raise ValueError("metric_args and max_metric_drop need a `metric`. Add one, or remove them.")
        if self.metric and self.max_accuracy_drop is not None:
            raise ValueError("max_accuracy_drop is for top-1 accuracy. With a `metric`, use max_metric_drop.")
        if self.compare and isinstance(self.max_error, dict) and self.max_error.keys() - {OTHERS}:
            raise ValueError("`compare` gives one number, so max_error cannot go by output. Give one limit.")
        return self

    @property
    def bounds_top1(self) -> bool:
        return self.min_agreement is not None or self.max_accuracy_drop is not None

    def functions(self) -> dict[str, str]:
        """Return the functions that validation calls, by setting."""
        return {key: text for key, text in {"compare": self.compare, "metric": self.metric}.items() if text}

    def with_defaults(self, precision: str) -> Tolerances:
        if self.metric and self.max_metric_drop is None:
            return self.model_copy(update={"max_metric_drop": DEFAULT_ACCURACY_DROP}).with_defaults(precision)
        if isinstance(self.max_error, dict) or (self.max_error is None and (self.bounds_top1 or self.metric)):
            by_output = {OTHERS: DEFAULT_MAX_ERROR[precision], **(self.max_error or {})}
            return self.model_copy(update={"max_error": by_output})
        max_error = self.max_error or DEFAULT_MAX_ERROR[precision]
        return self.model_copy(update={"max_error": max_error, "max_small_error": self.small_limit(max_error)})

    def limit(self, output: str = OTHERS) -> float:
        """Return the `max_error` of one output. The defaults must have been filled in."""
        assert self.max_error, "defaults are filled in by the plan"
        return (
            self.max_error.get(output, self.max_error[OTHERS]) if isinstance(self.max_error, dict) else self.max_error
        )

    def small_limit(self, max_error: float) -> float | Literal[False]:
        # Capped, because an error of 1 is what a zeroed channel gives.
        default = max(max_error, min(SMALL_VALUES_FACTOR * max_error, 0.5))
        return default if self.max_small_error is None else self.max_small_error

    def variation_limit(self, output: str) -> float | Literal[False]:
        """A `max_error` above the default says that such errors are expected."""
        if self.max_variation_error is not None:
            return self.max_variation_error
        return self.limit(output) <= DEFAULT_VARIATION_ERROR and DEFAULT_VARIATION_ERROR
