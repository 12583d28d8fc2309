"""Errors, with their exit codes, and the phrases that their messages share."""

import difflib
import importlib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

__all__ = ["BadSetting", "EngineError", "InputError", "PipelineError", "QueueFull", "SettingsError", "ShapeError"]


_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class PipelineError(Exception):
    """A fault that the user can fix. Its message says what, where, and what to do."""

    exit_code = 1


class SettingsError(PipelineError):
    """`params.yaml` or the command line is wrong."""

    exit_code = 2


class BadSetting(SettingsError):
    """A setting that does not suit the model or the data. The stage that meets it adds its line."""

    def __init__(self, key: tuple[str, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(key)}: {problem}" if key else problem)
        self.key = key
        self.problem = problem


class ShapeError(PipelineError):
    """The source model or its exported graph cannot run on the samples, or at some size in the range."""


class BuildError(PipelineError):
    """TensorRT has taken a graph, and failed to build it."""


class EngineError(PipelineError):
    """An engine cannot be loaded or run here."""


class InputError(EngineError, ValueError):
    """An engine was called with a wrong name, dtype or shape."""


class QueueFull(EngineError):
    """More calls are waiting than a `Batcher` may hold."""


TRUST_CODE = "If you trust it, set `trust_code: true` on the model."


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid choice, or all of them."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    if close:
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def summary(error: BaseException, lines: int = 6) -> str:
    """Return the type and the first lines of another library's exception."""
    text = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: " + "\n".join(text[:lines])


def is_out_of_memory(error: BaseException) -> bool:
    """Each library says this in its own words, and few raise MemoryError."""
    return bool(
        re.search(
            r"(?i)MemoryError|bad.?alloc|out of memory|(unable|failed) to allocate|can't allocate|OOM when",
            summary(error),
        )
    )


def is_disk_full(error: BaseException | None) -> bool:
    """Libraries wrap the system's error in their own, or only quote it."""
    if error is None:
        return False
    quoted = re.search(r"No space left|Disk quota exceeded|File too large|\d+ requested and \d+ written", str(error))
    return bool(quoted) or is_disk_full(error.__cause__ or error.__context__)


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turn the system's refusal into a `PipelineError`. A full disk is the cause of whatever else fails with it."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error):
            raise PipelineError(
                f"A file cannot be written, as the disk is full: {summary(error, 1)}\nFree some space and run this "
                "again. Temporary files go to TRT_PIPELINE_CACHE, or in a project to TMPDIR."
            ) from error
        if isinstance(error, OSError):
            raise PipelineError(str(error)) from error
        raise


def printable(text: str) -> str:
    """Spell out the control characters in text from a model or a file, which a terminal would act on."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def install_extra(extra: str) -> str:
    return f"Install trt-pipeline with its `{extra}` extra: `pip install '.[{extra}]'` in its folder."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PipelineError(f"{module} cannot be imported ({error}). {install_extra(extra)}") from None


def import_without(module: str, hidden: str) -> ModuleType:
    """Import a library as it would be on a machine that lacks one of its optional dependencies."""
    before = sys.modules.get(hidden)
    sys.modules[hidden] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(module)
    finally:
        del sys.modules[hidden]
        if before:
            sys.modules[hidden] = before
