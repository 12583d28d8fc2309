"""What each step finds, as typed records. Together they are an engine's verdict, and its entry in metrics.json."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from pipeline.files import read_json, write_json

R = TypeVar("R", bound="Record")
Status = Literal["passed", "unverified", "skipped", "failed"]
VERDICT = "verdict.json"
PASSED: Status = "passed"
UNVERIFIED: Status = "unverified"
SKIPPED: Status = "skipped"
FAILED: Status = "failed"
ADD_SAMPLES = "Add real samples: `data` in params.yaml, `samples` in `optimize`, or --data in `convert`."
RepairOutcome = Literal["met", "missed", "time limit", "not the precision"]


class Record(BaseModel):
    """Its JSON holds only the fields that were given. Fields from a later release are kept as they are."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, protected_namespaces=())

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def save(self, path: Path) -> None:
        write_json(path, self.to_json())

    @classmethod
    def load(cls: type[R], path: str | Path) -> R:
        return cls.model_validate(read_json(Path(path)))


class StepResult(Record):
    warnings: list[str] = Field(default_factory=list)


class ExportResult(StepResult):
    exporter: str | None = None
    opset: int | None = None


class SimplifyResult(StepResult):
    errors: dict[str, float | None] = Field(default_factory=dict)  # of the exported and of the simplified graph
    rewrites: dict[str, int] = Field(default_factory=dict)  # how many nodes each has replaced


def describe_rewrites(rewrites: dict[str, int]) -> str:
    listed = ", ".join(f"{name} ({count} node{'s' * (count > 1)})" for name, count in rewrites.items())
    return f"Rewritten for TensorRT: {listed}."


class KeptNode(Record):
    """A node that stays in a higher precision."""

    name: str
    reason: str


class RepairResult(Record):
    scored_on: str
    outcome: RepairOutcome
    trials: int
    lifted_nodes: int  # how many it moved to a higher precision
    error_before: float | None  # None for NaN or infinity
    best_error: float | None


class RecordedRepair(Record):
    """What `validate` has lifted on a GPU, so that a machine with none can build the same graph."""

    FILE: ClassVar[str] = "repair.json"

    format_version: int
    repaired_on: str
    graph: dict[str, str]  # the hashes of the graph before the repair
    lifted: dict[str, str]  # each node, with the reason
    seen: list[int]
    repair: RepairResult


class PrecisionResult(StepResult):
    low_precision_nodes: int | None = None
    low_precision_share: float | None = None  # of the FLOPs; None where loops or branches hold matmuls
    fp32_nodes: list[KeptNode] = Field(default_factory=list)
    fp16_nodes: list[KeptNode] = Field(default_factory=list)  # of an int8 or fp8 engine
    repair: RepairResult | None = None


class TuningTrial(Record):
    candidate: str
    device_ms: float | None
    outcome: str


class ParsedShapes(Record):
    """The shapes that TensorRT infers for the outputs at one point of the range. -1 is unknown."""

    sizes: dict[str, int]
    outputs: dict[str, list[int]]


class BuildResult(StepResult):
    parsed_shapes: list[ParsedShapes] = Field(default_factory=list)  # for validation alone
    rewrites: dict[str, int] = Field(default_factory=dict)  # in a verdict, those of `simplify` too
    size_mib: float | None = None
    tensorrt_segments: int | None = None
    fallback_operators: dict[str, int] = Field(default_factory=dict)
    tuning: list[TuningTrial] = Field(default_factory=list)


class OutputError(Record):
    error: float
    small_error: float
    cosine: float


class PaddingResult(Record):
    """What happens when one axis is padded with zeros up to the next tuned size."""

    same_result: bool
    speedup: float | None = None  # on a stream of mixed lengths; None where that was not timed
    by_default: bool = False


class DecodingResult(Record):
    """What happens when the samples' JPEGs are decoded and resized on the GPU."""

    error: float | None
    by_default: bool
    reason: str | None = None  # why a task does not do so


class Provenance(Record):
    source: str | None = None
    revision: str | None = None
    weights: str | None = None
    data: str | None = None
    files: dict[str, str] = Field(default_factory=dict)


class EngineInterface(Record):
    """What callers rely on: each tensor as `float32[batch, 3]`, and each dynamic axis's min, max and step."""

    inputs: dict[str, str] | None  # None in the metrics of release 0.1
    outputs: dict[str, str | None]
    dims: dict[str, tuple[int, int, int]]


class Outcome(Record):
    status: Status
    reason: str
    error: float | None  # the worst relative error of any output on any sample; None where none was measured


class Verdict(BuildResult, PrecisionResult, ExportResult, Outcome):
    """What validation found, and how the engine was made. docs/formats.md describes each field."""

    checked_on: Literal["gpu", "cpu"] | None = None
    gpu: str | None = None
    ran: bool = False
    first_difference: str | None = None
    failed_checks: list[str] = Field(default_factory=list)
    accuracy: float | None = None
    source_accuracy: float | None = None
    agreement: float | None = None
    batch_axis: str | None = None
    batch_independent: bool | None = None
    padding: dict[str, PaddingResult] = Field(default_factory=dict)
    split_batches: dict[int, int] = Field(default_factory=dict)
    gpu_decoding: DecodingResult | None = None
    outputs: dict[str, OutputError] = Field(default_factory=dict)
    shapes: list[dict[str, int]] = Field(default_factory=list)
    max_error: float | None = None
    budget: dict[str, float | str | dict[str, float]] = Field(default_factory=dict)  # the tolerances, by setting
    samples: int | None = None
    held_out_samples: int | None = None
    random_inputs: bool = False
    needs_samples: bool = False  # it computes in low precision, where random inputs prove too little
    error_by_stage: dict[str, float | None] = Field(default_factory=dict)
    path: str | None = None
    backend: str | None = None
    toolchain: dict[str, str] = Field(default_factory=dict)
    hashes: dict[str, str] = Field(default_factory=dict)
    provenance: Provenance | None = None
    interface: EngineInterface | None = None


class LayerTime(Record):
    name: str
    ms: float


class Timing(Record):
    """An engine's speed at one shape."""

    p50_ms: float
    p99_ms: float | None = None
    calls: int | None = None
    device_ms: float | None = None
    samples_per_s: float | None = None
    gpu_memory_mib: int | None = None
    start_s: float | None = None
    source_ms: float | None = None
    speedup: float | None = None
    slowest_layers: list[LayerTime] = Field(default_factory=list)


class JobRate(Record):
    """A task's speed from raw samples to answers."""

    samples_per_s: float
    source: str | None = None  # the call of the model's own library
    source_samples_per_s: float | None = None

    def __str__(self) -> str:
        own, other = f"{self.samples_per_s:,.0f} samples a second, from raw input to answer", self.source_samples_per_s
        return f"{own}; {self.source} does {other:,.0f} in fp16" if other else own


class BenchmarkResult(Record):
    timings: dict[str, Timing] = Field(default_factory=dict)
    job: JobRate | None = None


class PlannedEngine(Record):
    """What params.yaml says of an engine."""

    model: str
    precision: str
    deploy: bool = False
    target: str | None = None


class Released(Record):
    """What an engine is compared by, between two revisions of a project."""

    model: str
    precision: str
    status: Status
    deploy: bool = False
    target: str | None = None
    error: float | None = None
    accuracy: float | None = None
    metric: str | None = None  # what `accuracy` is, if not top-1
    gpu: str | None = None
    data: str | None = None  # the hash of its samples
    engine: str | None = None  # the hash of its file
    timings: dict[str, Timing] = Field(default_factory=dict)
    interface: EngineInterface | None = None


class Baseline(Record):
    revision: str
    engines: dict[str, Released]


class EngineMetrics(BenchmarkResult, PlannedEngine, Verdict):
    """One entry of metrics.json."""

    recommended: bool = False
