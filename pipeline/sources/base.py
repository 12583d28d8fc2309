"""The protocol of a source: a framework whose models the pipeline can load, run and export."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable

from pipeline.config.model import ExportSettings, ModelSettings, SourceSettings
from pipeline.data.interface import Declared, Interface
from pipeline.errors import require
from pipeline.runtime.manifest import Arrays, Tensor

if TYPE_CHECKING:
    import onnx_ir as ir

    from pipeline.data.feeds import Dataset, Feed


class Snapshot(Protocol):
    """The saved model. The reference and the export both start from it, so they cannot see different weights."""

    def run(self, feed: Arrays) -> Arrays: ...

    def weights(self) -> Arrays:
        """Return the weights under the framework's own names."""

    def export(self, example: Arrays, settings: ExportSettings) -> tuple[ir.Model, str]:
        """Return the ONNX model, and the name of the exporter that made it."""

    def attributes(self) -> object:
        """Return, as JSON, what the model holds besides its weights."""
        return None

    def on_gpu(self, feed: Arrays, half: bool) -> Callable[[], None] | None:
        """Return a function that runs the model once on the GPU, to time it; or None if it cannot."""
        return None


class Source(Protocol):
    """The model as the user has it."""

    mixes_samples: bool  # a sample's result depends on its batch by design

    @property
    def inputs(self) -> Sequence[Declared] | None:
        """The inputs, where the model lists them."""

    @property
    def fallback(self) -> Declared:
        """Otherwise, the name for a lone unnamed array and the dtype for floats."""

    def save(self, folder: Path, interface: Interface, example: Arrays) -> Sequence[Tensor]:
        """Write a snapshot, and return the outputs that are kept."""

    def restore(self, folder: Path, interface: Interface) -> Snapshot:
        """Open the snapshot that `save` wrote, reusing what is in memory."""


@runtime_checkable
class TakesPythonValues(Protocol):
    def constants(self, feed: Feed) -> tuple[dict[str, Any], list[str]]:
        """Return the Python values of a feed that cannot be an engine's inputs, and the names of those that can."""


@runtime_checkable
class PartOfAnApplication(Protocol):
    def recorded(self, data: Dataset) -> Dataset:
        """Return the module's calls as samples, with the manifest's `call`."""


class Framework(Protocol):
    """A source's `source` module. Importing it imports the framework."""

    def load(self, settings: SourceSettings) -> Source:
        """Load the file, function or hub model that `settings.source` names."""

    def adopt(self, model: object, settings: SourceSettings) -> Source:
        """Take a model that is in memory. Nothing done with the result changes that model."""

    def restore(self, settings: SourceSettings, folder: Path, interface: Interface) -> Snapshot:
        """Open a snapshot that another process wrote."""

    def reproducible(self, own_process: bool) -> AbstractContextManager[None]:
        """Fix the thread counts for loading a model in this block, and for running it afterwards.

        What cannot be undone is done only in a process of our own.
        """


class SourceSpec(Protocol):
    name: str
    module: str  # the framework's own, which the extra of the same name installs
    suffixes: tuple[str, ...]  # of its model files
    own_settings: tuple[str, ...] = ()  # the model settings that not every framework takes
    run_libraries: tuple[str, ...]  # whose versions can change the model's results
    export_libraries: tuple[str, ...] = ()
    hub_library: str | None = None  # loads hf://owner/name, where no file is named
    snapshot_needs_code: bool = False  # it holds only the weights, and the model's own code runs them
    timed_on_gpu: bool = False  # `Snapshot.on_gpu` works

    @property
    def work(self) -> str:
        """The module that loads and runs its models."""
        return f"{type(self).__module__}.source"

    def framework(self) -> Framework:
        require(self.module, extra=self.name)
        return cast(Framework, importlib.import_module(self.work))

    def check(self, model: ModelSettings) -> None:
        """Raise `BadSetting` for settings that this framework cannot meet."""
        return None

    def owns_object(self, model: object) -> bool:
        """Whether a model in memory is this framework's. This must not import the framework."""

    def may_be_quantized(self, model: object) -> bool:
        """Whether a model in memory, or at a `Path`, has its own Q/DQ nodes. None is one that is not at hand."""
        return False

    def owns_file(self, path: Path) -> bool:
        return path.suffix.lower() in self.suffixes

    def holds_only_weights(self, path: Path) -> bool:
        """Whether a file needs a function that builds its architecture."""
        return False

    def check_weights(self, path: Path) -> None:
        """Raise `BadSetting` if such a file cannot be loaded."""
        return None

    def external_files(self, path: Path) -> list[str]:
        """Return the files that a model file names, relative to its folder. `plan` caches the answer."""
        return []

    def companions(self, path: Path, setting: str) -> list[Path]:
        """Return the files that belong together by their names, where `setting` names this one."""
        return [path]
