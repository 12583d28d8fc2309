"""The record beside each engine: what it takes and gives, and what it was made from and for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import EngineError
from pipeline.files import read_json, write_json

FORMAT_VERSION = 2
_READ_ON_LOAD = {"strip_weights", "weight_streaming", "dla", "version_compatible"}
_MAPPINGS = ("state", "task", "preprocessing", "postprocessing", "constants", "call")
FILE_NAME = "manifest.json"
UNKNOWN = "unknown"
# The paths whose engines run inside a framework, each with the module of this package that holds its `RUNNER`.
FRAMEWORK_RUNNERS = {"torch-tensorrt": "torch_runner", "tf-trt": "tf_runner"}

if TYPE_CHECKING:
    import numpy as np

    from pipeline.results import Verdict

    Array = np.ndarray[Any, np.dtype[Any]]
else:
    Array = Any  # `plan` reads this module, and is quicker without NumPy
Arrays = dict[str, Array]
Shape = tuple[int, ...]


def sidecar(engine: Path) -> Path:
    """Return where the manifest of an engine is that has no folder of its own."""
    return engine.with_name(f"{engine.name}.{FILE_NAME}")


@dataclass(frozen=True)
class Tensor:
    """An input or output. A name in its shape is a dynamic axis, and -1 a size known only at run time."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    source_dtype: str | None = None  # the source model's dtype, where the engine's is narrower

    def at(self, sizes: Mapping[str, int]) -> Shape:
        """Return the shape with each dynamic axis at the given size."""
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.shape)

    def zeros(self, shape: Shape) -> Array:
        """Return zeros that take no memory on the host, and need no upload."""
        import numpy as np

        return np.broadcast_to(np.zeros((), self.dtype), shape)

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}[{', '.join(map(str, self.shape))}]"

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Tensor:
        return cls(record["name"], record["dtype"], tuple(record["shape"]), record.get("source_dtype"))


@dataclass(frozen=True)
class Range:
    """The sizes of a dynamic axis: `min`, `min + step`, and so on up to `max`."""

    min: int
    opt: tuple[int, ...]
    max: int
    step: int = 1
    equals: str = ""  # a sum of other axes and numbers, such as `past + 2 * seq - 1`

    def __contains__(self, size: int) -> bool:
        return self.min <= size <= self.max and (size - self.min) % self.step == 0

    def __str__(self) -> str:
        sizes = str(self.min) if self.min == self.max else f"{self.min} to {self.max}"
        return sizes + f" in steps of {self.step}" * (self.step > 1) + f" ({self.equals})" * bool(self.equals)

    @property
    def buckets(self) -> list[int]:
        """The sizes that padding fills up to."""
        return sorted({*self.opt, self.max})

    def nearest(self, size: int) -> int:
        """Return the first allowed size that holds `size`, or else the largest."""
        return min(self.max, max(self.min, size + (self.min - size) % self.step))

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Range:
        return cls(record["min"], tuple(record["opt"]), record["max"], record["step"], record.get("equals", ""))


def terms(text: str) -> list[tuple[int, str]]:
    """Read a sum as pairs of a factor and an axis. A plain number has the axis ""."""
    found = re.findall(r"(-?)\s*(?=\w)(\d*)(?:\s*\*\s*)?([^\W\d][\w.]*)?", text)
    return [(int(sign + (number or "1")), axis) for sign, number, axis in found]


def related(ranges: Mapping[str, Range], sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the sizes, with those of the axes that are sums worked out from the others."""
    sums = {axis: terms(own.equals) for axis, own in ranges.items() if own.equals}
    return {**sizes, **{axis: sum(n * sizes[term] if term else n for n, term in own) for axis, own in sums.items()}}


@dataclass(frozen=True)
class Bounds:
    """The least, tuned and greatest shape of an input, or values of an input that sets a shape."""

    min: Shape
    opt: Shape
    max: Shape

    def holds(self, numbers: Shape) -> bool:
        return all(low <= n <= high for low, n, high in zip(self.min, numbers, self.max, strict=True))

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Bounds:
        return cls(tuple(record["min"]), tuple(record["opt"]), tuple(record["max"]))


@dataclass(frozen=True)
class Profile:
    """One TensorRT optimization profile, by input name."""

    shapes: dict[str, Bounds]
    values: dict[str, Bounds] = field(default_factory=dict)

    @property
    def exact(self) -> bool:
        """Whether it takes one shape only."""
        return all(bounds.min == bounds.max for bounds in (*self.shapes.values(), *self.values.values()))

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Profile:
        shapes, values = (
            {name: Bounds.from_json(b) for name, b in record[key].items()} for key in ("shapes", "values")
        )
        return cls(shapes, values)


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: str

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability})"


@dataclass(frozen=True)
class BuiltFor:
    """Where an engine was built to run. A portable engine names no GPU."""

    platform: str
    gpu: str | None = None
    compute_capability: str | None = None


@dataclass(frozen=True)
class Shortcuts:
    """What validation has shown that the runtime may do."""

    independent_axis: str | None = None  # along it, no sample's result depends on another
    padded_axes: tuple[str, ...] = ()  # padding these with zeros changes no result, and is faster
    split_batches: tuple[tuple[int, int], ...] = ()  # a batch size, and that of the parts in which it is faster
    gpu_decoding: bool = False  # it meets its tolerances on the pixels of the GPU's JPEG decoder too

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Shortcuts:
        splits = tuple((whole, part) for whole, part in record.get("split_batches", ()))
        padded = tuple(record.get("padded_axes", ()))
        return cls(record.get("independent_axis"), padded, splits, record.get("gpu_decoding", False))


@dataclass(frozen=True)
class Manifest:
    name: str
    file: str
    precision: str
    backend: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    dims: dict[str, Range]
    profiles: tuple[Profile, ...]
    hashes: dict[str, str]
    toolchain: dict[str, str]
    target: BuiltFor
    path: str = "onnx"
    options: dict[str, Any] = field(default_factory=dict)  # the builder's, where they are not the defaults
    plugins: tuple[str, ...] = ()
    files: dict[str, str] = field(default_factory=dict)  # the hash of every other file that loading reads
    provenance: dict[str, Any] = field(default_factory=dict)  # the names behind the hashes
    network: dict[str, dict[str, int]] = field(default_factory=dict)  # its layers, counted by dtype and kind
    findings: Shortcuts = Shortcuts()
    state: dict[str, str] = field(default_factory=dict)  # each input that an output is fed back to, with that output
    task: dict[str, Any] = field(default_factory=dict)
    preprocessing: dict[str, Any] = field(default_factory=dict)  # how an image file becomes the input
    postprocessing: dict[str, Any] = field(default_factory=dict)  # what the engine does to the model's outputs
    constants: dict[str, Any] = field(default_factory=dict)  # the Python values in the model's feeds, built in
    call: dict[str, Any] = field(default_factory=dict)  # how an application calls the module that this replaces

    @property
    def hosted(self) -> bool:
        """Whether the file is a framework's own program, and no plain engine."""
        return self.path in FRAMEWORK_RUNNERS

    @property
    def holds_host_code(self) -> bool:
        """Whether loading it runs code from its files on the CPU: plugins, a framework's program, or a runtime."""
        return bool(self.plugins or self.hosted or self.options.get("version_compatible"))

    @property
    def is_foreign(self) -> bool:
        """Whether another tool built the engine, so that this manifest only holds what TensorRT says of it."""
        return self.precision == UNKNOWN

    @property
    def verdict(self) -> dict[str, str]:
        """The `status` and the `reason` that validation gave. It is empty in the folder that `build` writes."""
        return dict(self.provenance.get("verdict", {}))

    def range(self, axis: int | str) -> Range:
        """Return the sizes of one of an input's axes, dynamic or not."""
        return self.dims[axis] if isinstance(axis, str) else Range(axis, (axis,), axis)

    def batch_sizes(self, axis: int | str) -> list[int]:
        """Return the sizes at which to run a batch axis: the tuned ones, or with only one of those, the max too."""
        return list(sizes.opt) if len((sizes := self.range(axis)).opt) > 1 else sizes.buckets

    def with_verdict(self, verdict: Verdict) -> Manifest:
        findings = Shortcuts(
            verdict.batch_axis if verdict.batch_independent else None,
            tuple(axis for axis, found in verdict.padding.items() if found.by_default),
            tuple(verdict.split_batches.items()),
            bool(verdict.gpu_decoding and verdict.gpu_decoding.by_default),
        )
        provenance = {**self.provenance, "verdict": {"status": verdict.status, "reason": verdict.reason}}
        return replace(self, provenance=provenance, findings=Shortcuts() if verdict.status == "failed" else findings)

    def save(self, folder: Path) -> None:
        self.write(folder / FILE_NAME)

    def write(self, path: Path) -> None:
        """Write the oldest version whose readers load this engine rightly, so that servers need not upgrade."""
        plain = not (self.hosted or self.files or self.options.keys() & _READ_ON_LOAD)
        record = asdict(self)
        record["dims"] = {axis: {k: v for k, v in own.items() if v != ""} for axis, own in record["dims"].items()}
        write_json(path, {"format_version": 1 if plain else FORMAT_VERSION, **record})

    @classmethod
    def load(cls, folder: str | Path) -> Manifest:
        """Read the manifest in an engine's folder."""
        return cls.read(Path(folder, FILE_NAME))

    @classmethod
    def read(cls, path: Path) -> Manifest:
        try:
            record = read_json(path)
            if record["format_version"] > FORMAT_VERSION:
                raise EngineError(
                    f"{path} has format version {record['format_version']}, and this trt-pipeline reads up to "
                    f"{FORMAT_VERSION}. Upgrade trt-pipeline."
                )
            return cls(
                name=record["name"],
                file=record["file"],
                precision=record["precision"],
                backend=record["backend"],
                inputs=tuple(map(Tensor.from_json, record["inputs"])),
                outputs=tuple(map(Tensor.from_json, record["outputs"])),
                dims={name: Range.from_json(sizes) for name, sizes in record["dims"].items()},
                profiles=tuple(map(Profile.from_json, record["profiles"])),
                hashes=dict(record["hashes"]),
                toolchain=dict(record["toolchain"]),
                target=BuiltFor(**record["target"]),
                path=record.get("path", "onnx"),
                options=dict(record.get("options", {})),
                plugins=tuple(record.get("plugins", ())),
                files=dict(record.get("files", {})),
                provenance=dict(record.get("provenance", {})),
                network=dict(record.get("network", {})),
                findings=Shortcuts.from_json(record.get("findings", {})),
                **{key: dict(record.get(key, {})) for key in _MAPPINGS},
            )
        except (FileNotFoundError, NotADirectoryError):
            raise EngineError(
                f"{path} does not exist. Give the folder of a built engine, such as artifacts/validate/<name>; "
                "`dvc repro` builds it and `dvc pull` fetches it."
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise EngineError(f"{path} is damaged ({error!r}). Restore it with `dvc checkout --force`.") from None
