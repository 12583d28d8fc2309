"""Take a window of samples through an engine, in batches of its tuned shapes. The rows come back in order."""

from __future__ import annotations

import bisect
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.config.model import Images
from pipeline.config.task_kinds import ONLY_PAIRS, PAIRED, PROCESSOR
from pipeline.console import warn
from pipeline.data import gpu_images, images
from pipeline.data.gpu_images import Size
from pipeline.errors import EngineError, InputError, PipelineError
from pipeline.runtime import Engine
from pipeline.runtime.cuda import Device
from pipeline.runtime.manifest import Array, Arrays, Manifest, Tensor
from pipeline.runtime.rows import best_batch
from pipeline.tasks import streaming, text
from pipeline.tasks.processors import Pretrained

# What a call costs by itself, in the work that would take as long. It decides when a few samples fill a large batch.
_CALL_TOKENS, _CALL_IMAGES = 2048, 8
_TEXTS_A_WINDOW = 1024

_ALL = slice(None)


class Rows(NamedTuple):
    outputs: Arrays
    image_sizes: Sequence[Size | None] = ()  # width and height


def saved_processor(folder: Path, manifest: Manifest) -> Pretrained:
    """Return the tokenizer or processor of the model that an engine was built from."""
    if not manifest.task:
        raise EngineError(f"Engine '{manifest.name}' has no task, so it takes arrays. Add `task` to its model.")
    if not (manifest.preprocessing or (folder / PROCESSOR).is_dir()):
        raise EngineError(
            f"{folder} has no `{PROCESSOR}` folder. Copy the engine's whole folder, and if its model's "
            "`data` is arrays, set that to images or audio."
        )
    return Pretrained(str(folder.absolute() / PROCESSOR))


def takes_images(inputs: Sequence[Tensor]) -> bool:
    """Tell a processor's pixels from its features of audio, which have no axis for channels."""
    return any(len(tensor.shape) > 3 for tensor in inputs)


def as_file(sample: Any) -> Path | bytes:
    if isinstance(sample, bytes | bytearray | memoryview):
        return bytes(sample)
    if isinstance(sample, str | os.PathLike):
        return Path(sample)
    raise InputError(f"This engine takes the path or the bytes of a file, and not a {type(sample).__name__}.")


class Texts:
    """Sorts texts by length, so that little of a batch is padding."""

    window = _TEXTS_A_WINDOW

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self._names, self._task = [tensor.name for tensor in manifest.inputs], manifest.task["name"]
        batch, self._axis = manifest.inputs[0].shape[:2]
        self._rows, self._range = manifest.batch_sizes(batch), manifest.range(self._axis)
        self._lengths = self._range.buckets
        self._format = text.TextFormat(saved_processor(folder, manifest), manifest.task, self._range.max, is_saved=True)
        # The folders of release 0.2 do not say. Their batches are as long as their longest text, as they were.
        self._ignores_padding = manifest.task.get("ignores_padding")
        self._may_pad = self._ignores_padding is not False and self._format.has_padding
        # Outputs with a row for each token can be joined only at one length.
        self.is_by_token = self._axis in manifest.dims and any(self._axis in t.shape for t in manifest.outputs)

    def _checked(self, samples: Sequence[Any]) -> Sequence[Any]:
        if set(map(type, samples)) != {str}:
            samples = [text.checked(sample, self._task in PAIRED) for sample in samples]
        if self._task in ONLY_PAIRS and not all(isinstance(sample, tuple) for sample in samples):
            pair = "(query, passage)" if self._task == "reranking" else "(question, context)"
            raise InputError(f"This engine takes pairs of texts. Pass each as {pair}.")
        return samples

    def feed(self, samples: Sequence[Any]) -> Arrays:
        """Return all samples as one batch."""
        return self._format.feed(self._checked(samples), self._range, self._names)

    def _length(self, count: int) -> int:
        if not self._ignores_padding:
            return self._range.nearest(count)
        return self._lengths[bisect.bisect_left(self._lengths, count)]

    def _batches(self, lengths: Array, at_one_length: bool) -> Iterator[tuple[Array, int, int]]:
        """Yield the places of each batch's texts, with its rows and its length."""
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            length = self._length(longest := int(lengths.max() if at_one_length else lengths[order[0]]))
            count = len(order) if self._may_pad or at_one_length else int((lengths[order] == longest).sum())
            rows = best_batch(count, self._rows, _CALL_TOKENS / length)
            yield order[: min(rows, count)], rows, length
            order = order[min(rows, count) :]

    def _results(
        self, engine: Engine, tokens: text.Tokens, at_one_length: bool = False
    ) -> Iterator[tuple[Array, Arrays]]:
        """Yield the places of each batch's texts, with its outputs."""
        batches = list(self._batches(tokens.lengths, at_one_length))
        feeds = [
            self._format.padded(tokens, length, _filled(places, rows), self._names) for places, rows, length in batches
        ]
        results = engine.map(feeds) if self.is_by_token else engine.run_all(feeds)
        return zip((places for places, _, _ in batches), results, strict=True)

    def rows(self, engine: Engine, samples: Sequence[Any]) -> Rows:
        tokens, outputs = self._format.tokens(self._checked(samples)), dict[str, Array]()
        for places, result in self._results(engine, tokens, at_one_length=self.is_by_token):
            for name, array in result.items():
                if name not in outputs:
                    outputs[name] = np.empty((len(samples), *array.shape[1:]), array.dtype)
                outputs[name][places] = array[: len(places)]
        for tensor in engine.manifest.outputs if self.is_by_token else ():
            real = self._real(self._range.nearest(int(tokens.lengths.max())))
            outputs[tensor.name] = outputs[tensor.name][tuple(real if a == self._axis else _ALL for a in tensor.shape)]
        return Rows(outputs)

    def _real(self, length: int) -> slice:
        return slice(-length, None) if self._format.pads_left else slice(length)


class Files:
    """Prepares images or recordings on all cores, or JPEGs on the GPU where validation has checked that."""

    is_by_token = False

    def __init__(self, manifest: Manifest, folder: Path, cores: Executor, device: Device | None = None) -> None:
        self._manifest, self._found, self._cores = manifest, saved_processor(folder, manifest), cores
        self._images = Images.model_validate(manifest.preprocessing) if manifest.preprocessing else None
        self._rows = manifest.batch_sizes(manifest.inputs[0].shape[0])
        self._rows = self._rows if manifest.dims.keys() <= {manifest.inputs[0].shape[0]} else self._rows[:1]
        self.window, self._on_gpu = self._rows[-1], None
        if device and self._images and manifest.findings.gpu_decoding and gpu_images.is_installed():
            try:
                self._on_gpu = gpu_images.Decoders(device, manifest, cores, streaming.AT_ONCE)
                self.window = self._on_gpu.window
            except (PipelineError, RuntimeError) as error:
                warn(f"Images are decoded on the CPU, as the GPU's decoder does not start: {error}")

    def _prepared(self, sample: Any) -> tuple[Arrays, Size | None]:
        file, inputs, size = as_file(sample), self._manifest.inputs, None
        if self._images:
            size = (image := images.opened(file, self._images.mode)).size
            return {
                inputs[0].name: images.prepared(image, self._images)[None].astype(inputs[0].dtype, copy=False)
            }, size
        if takes_images(inputs):
            size = (image := images.opened(file, "RGB")).size
            feed = self._found.pixels(image)
        else:
            feed = self._found.features(file)
        if not feed.keys() >= (names := {tensor.name for tensor in inputs}):
            raise InputError(f"The engine takes {', '.join(sorted(names))}, which this kind of file does not give.")
        return {tensor.name: feed[tensor.name] for tensor in inputs}, size

    def feed(self, samples: Sequence[Any]) -> Arrays:
        """Return all samples as one batch."""
        return _joined([feed for feed, _ in self._cores.map(self._prepared, samples)])

    def _batches(self, count: int) -> Iterator[tuple[int, int]]:
        """Yield each batch's first sample and its rows."""
        first = 0
        while first < count:
            yield first, (rows := best_batch(count - first, self._rows, _CALL_IMAGES))
            first += rows

    def rows(self, engine: Engine, samples: Sequence[Any]) -> Rows:
        batches, sizes = list(self._batches(len(samples))), list[Size | None]()
        if self._on_gpu:
            with self._on_gpu.prepared(list(map(as_file, samples))) as (array, found):
                results = engine.run_all([{engine.manifest.inputs[0].name: array.rows(*own)} for own in batches])
            sizes += found
        else:
            feeds, sizes[:] = zip(*self._cores.map(self._prepared, samples), strict=True)
            feeds += feeds[-1:] * (sum(batches[-1]) - len(feeds))
            results = [engine(_joined(feeds[first : first + rows])) for first, rows in batches]
        return Rows({name: array[: len(samples)] for name, array in joined_rows(results).items()}, sizes)


def _filled(places: Array, rows: int) -> Array:
    return places if len(places) == rows else np.resize(places, rows)


def _joined(feeds: Sequence[Arrays]) -> Arrays:
    if len({tuple(array.shape for array in feed.values()) for feed in feeds}) > 1:
        raise InputError("The model's processor gives these files different sizes. Pass one at a time.")
    return joined_rows(feeds)


def joined_rows(parts: Sequence[Arrays]) -> Arrays:
    if any(array.shape[1:] != parts[0][name].shape[1:] for part in parts for name, array in part.items()):
        most = len(next(iter(parts[0].values())))
        raise InputError(f"The outputs have other shapes in each batch. Pass at most {most} samples at a time.")
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def of(manifest: Manifest, folder: Path, cores: Executor, device: Device | None = None) -> Texts | Files:
    return Texts(manifest, folder) if "max_length" in manifest.task else Files(manifest, folder, cores, device)
