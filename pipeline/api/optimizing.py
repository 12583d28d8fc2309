"""`pipeline.optimize`: from a model to a checked engine, in one call."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.console import showing, verbosity, warn
from pipeline.errors import explaining_os_errors
from pipeline.files import cache_folder, hash_json
from pipeline.results import FAILED, PASSED, Status, Verdict

if TYPE_CHECKING:
    from pipeline.runtime import Engine
    from pipeline.runtime.engine import Where


@dataclass(frozen=True)
class Result:
    """An engine on disk, and what validation found."""

    folder: Path
    verdict: Verdict
    graph: Path | None = None  # the ONNX file that TensorRT was given, in the cache; None on a path with none

    @property
    def status(self) -> Status:
        """`passed` on a GPU, `unverified` where no GPU or no real sample has checked it, or `failed`."""
        return self.verdict.status

    @property
    def error(self) -> float | None:
        """The worst relative error against the source model. None where none was measured."""
        return self.verdict.error

    @property
    def reason(self) -> str:
        return self.verdict.reason

    def load(self, device: Where = 0, **options: Any) -> Engine:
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

    Each step that is unchanged since an earlier call is taken from the cache.

    Args:
        model: A PyTorch module, a Keras model, an `onnx.ModelProto`, the path of a model file, or `hf://owner/name`.
            It is left as it is.
        samples: An iterable of feeds, each a dict of arrays by input name, or one array for a model with one input.
            A `DataLoader` of (inputs, labels) pairs works too.
            A hub model also takes a list of texts, of pairs of texts, or of the paths or bytes of images or audio.
            A path is read as `data` is in params.yaml. Without samples, the inputs are random.
        output_dir: The folder for the engine, its manifest and its verdict. An engine that is there is replaced,
            unless the new one has failed. Other files stay. By default it is a folder in the cache.
        verbose: Print each step, and TensorRT's log.
        **settings: The keys of a model and of an engine in params.yaml, such as `precision`, `dims` or `validate`.

    Returns:
        The engine's folder and its verdict. A missed tolerance gives the status `failed`, and raises nothing.

    Raises:
        pipeline.errors.PipelineError: The settings are wrong, or the model cannot be converted.
    """
    from pipeline.api import conversion, publishing, scratch
    from pipeline.api.request import Request
    from pipeline.data import raw
    from pipeline.workflow.workspace import RawSamples

    folder = None if output_dir is None else Path(output_dir).expanduser().absolute()
    name = folder.name if folder else "model"
    with (
        explaining_os_errors(),
        showing() if verbose else nullcontext(),
        verbosity(verbose),
        scratch.folder() as temporary,
    ):
        if raw.are_raw(samples):
            raw.write(listed := list(samples), temporary / raw.FOLDER, raw.kind_of(listed))  # type: ignore[call-overload]
            samples = RawSamples(temporary / raw.FOLDER)
        if folder:
            publishing.check(folder)
        request = Request.parse(model, samples, settings)
        parts = {str(part.model.part): part for part in request.parts()} or {"": request}
        for part in filter(None, parts):
            if folder:
                publishing.check(folder / part)
            (temporary / part).mkdir(exist_ok=True)
        done = {part: conversion.convert(own, temporary / part) for part, own in parts.items()}
        worst = max(
            done.values(),
            key=lambda own: (own.verdict.status == FAILED, own.verdict.status != PASSED, own.verdict.error or 0),
        )
        has_failed = worst.verdict.status == FAILED
        hashes = [own.verdict.hashes for own in done.values()]
        in_cache = cache_folder().absolute() / "engines" / (hash_json(hashes)[:16] + "-failed" * has_failed)
        if folder and has_failed and all(publishing.holds_a_good_engine(folder / part) for part in parts):
            warn(f"The new engine has failed, so {folder} keeps its earlier one. The failed one is in {in_cache}.")
            folder = None
        folder = folder or in_cache
        for part, own in done.items():
            publishing.publish(own.folder, folder / part, f"{name}/{part}" if part else name)
    return Result(folder, worst.verdict, worst.graph)
