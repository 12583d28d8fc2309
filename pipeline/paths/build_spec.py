"""What every path is given, and the manifest that each writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.config.build import BuildSettings
from pipeline.data import ranges as sizes
from pipeline.data.interface import Interface
from pipeline.data.ranges import Ranges
from pipeline.files import hash_file, visible_files
from pipeline.runtime.compatibility import this_platform
from pipeline.runtime.manifest import BuiltFor, Gpu, Manifest, Profile, Range, Tensor
from pipeline.version import __version__


@dataclass(frozen=True)
class BuildSpec:
    name: str
    precision: str
    settings: BuildSettings  # with the backend chosen
    interface: Interface
    ranges: Ranges
    gpu: Gpu | None = None  # that the engine is tied to
    hashes: Mapping[str, str] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)
    skip_rewrites: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"Building {self.name}"

    def around(self, *points: sizes.Point) -> BuildSpec:
        """Return a build that has few profiles but those in which some shapes run, and so is quick."""
        if self.settings.build.profiles or any(own.equals for own in self.ranges.values()):
            return self
        tuned = [point for point in sizes.opt_points(self.ranges) if point in points]
        opts = {axis: tuple(sorted({point[axis] for point in tuned})) for axis in self.ranges}
        if all(point in tuned for point in points):
            return replace(self, ranges={axis: Range(own[0], own, own[-1]) for axis, own in opts.items()})
        whole = {axis: replace(own, opt=tuple(sorted({*opts[axis], own.opt[-1]}))) for axis, own in self.ranges.items()}
        return replace(self, ranges=whole)

    def whole_range(self) -> tuple[Profile, ...]:
        """Return the one profile of a path that takes no more."""
        return sizes.profiles(self.interface, self.ranges, {})[-1:]

    def describe(
        self,
        folder: Path,
        file: str,
        toolchain: Mapping[str, str],
        profiles: Sequence[Profile],
        tensors: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None,
        **changes: Any,
    ) -> None:
        """Write the manifest of all that a folder holds. `tensors` is needed where they differ from the model's."""
        inputs, outputs = tensors or (self.interface.inputs, self.interface.outputs)
        found = {path.relative_to(folder).as_posix(): hash_file(path) for path in visible_files(folder)}
        manifest = Manifest(
            name=self.name,
            file=file,
            precision=self.precision,
            backend=self.settings.backend,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            dims=self.ranges,
            profiles=tuple(profiles),
            hashes={"engine": found.pop(file), **self.hashes},
            toolchain={**toolchain, "trt-pipeline": __version__},
            target=BuiltFor(this_platform(), *(astuple(self.gpu) if self.gpu else ())),
            path=self.settings.path,
            options=self.settings.build.model_dump(mode="json", exclude_defaults=True, exclude={"profiles"}),
            files=found,
            provenance=dict(self.provenance),
            state=self.interface.state,
            task=self.interface.task,
            constants=self.interface.constants,
            call=self.interface.call,
            preprocessing=self.interface.images,
            postprocessing={"nms": self.interface.nms} if self.interface.nms else {},
        )
        replace(manifest, **changes).save(folder)
