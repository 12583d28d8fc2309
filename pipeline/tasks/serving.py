"""Call a task's engines with text, images or audio. This needs tokenizers and processors, and no PyTorch."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, overload

from pipeline.config.task_kinds import GENERATING, PARTS, WINDOWED
from pipeline.data.raw import Sample
from pipeline.errors import EngineError, InputError
from pipeline.runtime import Engine
from pipeline.runtime.engine import Where
from pipeline.runtime.manifest import Arrays
from pipeline.runtime.signature import closed
from pipeline.tasks import routes, streaming
from pipeline.tasks.answers import TOP_K, Answer, Answers
from pipeline.tasks.spans import Spans
from pipeline.tasks.writing import Writer

_START_SECONDS = 1.5
_SPEECH = "speech-to-text"


def folders_of(path: Path) -> list[Path]:
    """Return the folders of an engine's parts, which are inside its folder, or else its own."""
    parts = [path / str(part) for part in PARTS[_SPEECH]]
    return parts if any(part.is_dir() for part in parts) else [path.parent if path.is_file() else path]


class Task:
    """Create it with `pipeline.tasks.load`. Threads may share it."""

    def __init__(self, engines: Sequence[Engine], parts: Sequence[Path], warming: Executor | None = None) -> None:
        self.engines, manifest = list(engines), engines[-1].manifest
        if manifest.task.get("name") == _SPEECH and len(engines) == 1:
            raise EngineError(
                f"Engine '{manifest.name}' is one part of a model. Load the folder that holds both parts."
            )
        if len({(each.manifest.task.get("location"), each.manifest.task.get("revision")) for each in engines}) > 1:
            raise EngineError(
                f"The parts of '{manifest.name}' come from different models. Run `dvc repro`, or `dvc checkout`."
            )
        self._windows, self._cores = ThreadPoolExecutor(streaming.AT_ONCE), ThreadPoolExecutor(os.cpu_count())
        self._answers, self._warming = Answers(manifest), warming
        self._route: routes.Texts | routes.Files | Writer | None
        if manifest.task.get("name") in GENERATING:
            self._route = Writer(engines, parts, self._cores)
        elif manifest.task.get("name") in WINDOWED:
            self._route = Spans(manifest, parts[0])
        else:
            self._route = routes.of(manifest, parts[0], self._cores, engines[0].device)

    @classmethod
    def load(cls, path: Path, device: Where, **options: Any) -> Task:
        """On a GPU every tuned shape is run once, so that no call waits for its kernels to compile.

        Where they are in the kernel cache, the last shapes may be set up while the first calls run.
        """
        start = time.monotonic()
        with contextlib.ExitStack() as opened:
            parts = folders_of(path)
            with ThreadPoolExecutor() as loaders:
                others = [loaders.submit(Engine.load, part, device, **options) for part in parts[:-1]]
                try:
                    last = opened.enter_context(Engine.load(parts[-1], device, **options))
                finally:
                    engines = [opened.enter_context(each.result()) for each in others]
            engines.append(last)
            pool = opened.enter_context(ThreadPoolExecutor())
            warming = [pool.submit(engine.warm_up) for engine in engines if engine.device]
            task = cls(engines, parts, pool)
            is_cached = all(engine.has_cached_kernels for engine in engines)
            for each in wait(warming, max(0, start + _START_SECONDS - time.monotonic()) if is_cached else None).done:
                each.result()
            opened.pop_all()
        return task

    @property
    def _open(self) -> routes.Texts | routes.Files | Writer:
        if self._route is None:
            raise closed(self.engines[-1].manifest)
        return self._route

    def __call__(self, samples: Iterable[Sample]) -> Arrays:
        """Return the engine's outputs, with one row for each sample."""
        if isinstance(route := self._open, Writer):
            raise InputError("This engine generates text. Call `generate`.")
        if not (samples := list(_listed(samples))):
            raise InputError("Pass a list of at least one sample.")
        work, window = (
            functools.partial(route.rows, self.engines[0]),
            len(samples) if route.is_by_token else route.window,
        )
        return routes.joined_rows([rows.outputs for rows in streaming.results(work, samples, window, self._windows)])

    def map(
        self,
        samples: Iterable[Sample],
        *,
        threshold: float | None = None,
        top_k: int | None = TOP_K,
        max_new_tokens: int | None = None,
        language: str | None = None,
    ) -> Iterator[Answer]:
        """Yield each sample's answer, in order and in bounded memory: a vector, score, labels, spans, boxes or text.

        A bad sample raises an `InputError` that names it, after the answers before it.

        Args:
            samples: Texts, pairs of texts, or the paths or bytes of images or recordings.
            threshold: The least score of a box. By default it is that of the model's library.
            top_k: The most labels of a sample. None gives all.
            max_new_tokens: The most tokens to generate. None goes on until the cache is full.
            language: That of the speech, such as `en`. By default the model picks it.
        """
        work: Callable[[list[Any]], list[Answer]]
        if isinstance(route := self._open, Writer):
            route.check(max_new_tokens, language)
            work = functools.partial(route.texts, most=max_new_tokens, language=language)
        elif isinstance(route, Spans):
            route.check()
            work = functools.partial(route.answers, self.engines[0])
        else:
            finish, engine = self._answers.finisher(threshold, top_k), self.engines[0]
            work = lambda some: finish(route.rows(engine, some))  # noqa: E731
        windows = streaming.results(work, _listed(samples), route.window, self._windows)
        return self._each(windows)

    def _each(self, windows: Generator[list[Answer], None, None]) -> Iterator[Answer]:
        with contextlib.closing(windows):
            while self._open and (answers := next(windows, None)):
                yield from answers

    def predict(self, samples: Iterable[Sample], **options: Any) -> list[Answer]:
        """Return the answers of `map` as a list."""
        return list(self.map(samples, **options))

    @overload
    def generate(
        self, sample: list[Any], max_new_tokens: int | None = ..., language: str | None = ...
    ) -> list[str]: ...
    @overload
    def generate(
        self, sample: str | Path | bytes, max_new_tokens: int | None = ..., language: str | None = ...
    ) -> str: ...
    def generate(self, sample: Any, max_new_tokens: int | None = None, language: str | None = None) -> Any:
        """Return the greedy continuation of a prompt, or the transcript of a recording. A list gives a list."""
        if not isinstance(route := self._open, Writer):
            raise InputError("This engine generates no text. Call it with a list of samples.")
        if isinstance(sample, list | tuple):
            return self.predict(sample, max_new_tokens=max_new_tokens, language=language)
        route.check(max_new_tokens, language)
        return route.texts([sample], max_new_tokens, language)[0]

    def close(self) -> None:
        self._route = None
        for pool in filter(None, (self._windows, self._cores, self._warming)):
            pool.shutdown(cancel_futures=True)
        for engine in self.engines:
            engine.close()

    def __enter__(self) -> Task:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed(samples: Any) -> Any:
    if isinstance(samples, str | bytes | os.PathLike | dict) or not isinstance(samples, Iterable):
        raise InputError("Pass a list of samples: texts, pairs of texts, or the paths or bytes of images or audio.")
    if isinstance(samples, Iterator):  # it is read ahead, and may fill one buffer again for each sample
        return (own.copy() if isinstance(own, list | bytearray) else own for own in samples)
    return samples
