"""`pipeline.optimize`: from a model to a checked engine, in one call."""

from __future__ import annotations

import os
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.request import Request
from pipeline.console import verbosity
from pipeline.errors import EngineError, PipelineError, SettingsError
from pipeline.files import cache_folder, copy_file, visible_files
from pipeline.results import VERDICT, Status, Verdict
from pipeline.runtime.manifest import FILE_NAME, Manifest

if TYPE_CHECKING:
    from pipeline.runtime import Engine


@dataclass(frozen=True)
class Result:
    """An engine on disk, and what validation found."""

    folder: Path
    verdict: Verdict

    @property
    def status(self) -> Status:
        """`passed` on a GPU, `unverified` where only the graph could be checked on the CPU, or `failed`."""
        return self.verdict.status

    @property
    def error(self) -> float | None:
        """The worst relative error against the source model. None where none was measured."""
        return self.verdict.error

    @property
    def reason(self) -> str:
        return self.verdict.reason

    def load(self, device: int = 0, **options: Any) -> Engine:
        """Load the engine. This takes the options of `Engine.load`."""
        from pipeline.runtime import Engine

        return Engine.load(self.folder, device, **options)

    def __repr__(self) -> str:
        return f"Result(status={self.status!r}, error={self.error}, folder={str(self.folder)!r})"


def optimize(
    model: object,
    samples: object = None,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Result:
    """Build a TensorRT engine from a model, and check it against that model.

        result = pipeline.optimize(net, [{"image": batch}], precision="fp16", output_dir="engines/net")
        engine = result.load()

    Args:
        model: A PyTorch module, a Keras model, an `onnx.ModelProto`, the path of a model file, or `hf://owner/name`.
            It is left as it is.
        samples: An iterable of feeds, each a dict of arrays by input name, or one array for a model with one input.
            A `DataLoader` of (inputs, labels) pairs works too.
            A path is read as `data` is in params.yaml. Without samples, the inputs are random.
        output_dir: The folder for the engine, its manifest and its verdict. An engine that is there is replaced, and
            other files stay. By default it is a folder in the cache.
        verbose: Print TensorRT's log.
        **settings: The keys of a model and of an engine in params.yaml, such as `precision`, `dims` or `validate`.

    Returns:
        The engine's folder and its verdict. A missed tolerance gives the status `failed`, and raises nothing.

    Raises:
        pipeline.errors.PipelineError: The settings are wrong, or the model cannot be converted.
    """
    from pipeline.api import conversion  # it imports ONNX

    folder = None if output_dir is None else Path(output_dir).expanduser().absolute()
    if folder:
        _files_to_replace(folder)  # refuse a wrong folder before the work
    with _process_state_kept(), verbosity(verbose), tempfile.TemporaryDirectory() as scratch:
        request = Request.parse(model, samples, settings, folder.name if folder else "model")
        built, verdict = conversion.convert(request, Path(scratch))
        folder = folder or cache_folder().absolute() / "engines" / verdict.hashes["plan"][:16]
        _publish(built, folder)
    return Result(folder, verdict)


@contextmanager
def _process_state_kept() -> Iterator[None]:
    """Keep all temporary files in our cache. Afterwards, restore the random generators and the environment."""
    import numpy as np

    try:
        (temporary := cache_folder().absolute() / "tmp").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=temporary).close()
    except OSError as error:
        raise PipelineError(
            f"The cache cannot be written ({error}). Set TRT_PIPELINE_CACHE to a writable folder."
        ) from None
    with ExitStack() as afterwards:
        afterwards.callback(random.setstate, random.getstate())
        afterwards.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            afterwards.enter_context(torch.random.fork_rng(devices=[]))
        afterwards.callback(_forget_variables, set(os.environ))  # as PyTorch notes its temporary folder there
        afterwards.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = str(temporary)
        yield


def _forget_variables(kept: set[str]) -> None:
    for name in os.environ.keys() - kept:
        del os.environ[name]


def _files_to_replace(folder: Path) -> list[str]:
    """Return the files of the engine that a folder holds. Refuse a folder where another program's would be lost."""
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise SettingsError(f"output_dir: {folder} is a file, or is inside one. Give a folder.")
    if not os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK):
        raise SettingsError(f"output_dir: {folder} is not writable. Choose another folder.")
    try:
        manifest = Manifest.load(folder)
    except EngineError:
        names = FILE_NAME, VERDICT, "model.engine", "model.pt2", "saved_model", "weights.onnx", "plugins"
        if foreign := [name for name in names if (folder / name).exists()]:
            problem = f"{folder} holds {', '.join(foreign)}, and no manifest of ours says that it may be replaced."
            raise SettingsError(f"output_dir: {problem} Choose another folder, or remove it.") from None
        return []
    return [manifest.file, *manifest.files]


def _publish(built: Path, folder: Path) -> None:
    """The manifest comes last. Until then, the old one's hashes keep a half-replaced engine from loading."""
    old, new = _files_to_replace(folder), [file.relative_to(built).as_posix() for file in visible_files(built)]
    for name in sorted(new, key=lambda name: name == FILE_NAME):
        copy_file(built / name, folder / name)
    for name in set(old) - set(new):
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink(missing_ok=True)
