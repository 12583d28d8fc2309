"""What the product says. It goes to the logger `pipeline`, which a command shows on the terminal.

Lines are plain text, so that users' names are never read as markup.
"""

from __future__ import annotations

import atexit
import gc
import io
import logging
import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from pipeline.errors import PipelineError, explaining_os_errors, printable

if TYPE_CHECKING:
    from rich.progress import Progress

VERBOSE = "TRT_PIPELINE_VERBOSE"


_log = logging.getLogger("pipeline")


def say(message: str) -> None:
    _log.info("%s", printable(message))


def warn(message: str) -> None:
    _log.warning("%s", printable(message))


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            print(record.getMessage(), flush=True)
        else:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)


_terminal = _Terminal()


@contextmanager
def showing() -> Iterator[None]:
    """Print every message during the block, as a command does. Otherwise Python prints only the warnings."""
    before = _log.handlers, _log.propagate, _log.level
    _log.handlers, _log.propagate = [_terminal], False
    _log.setLevel(logging.INFO)
    try:
        yield
    finally:
        _log.handlers, _log.propagate = before[:2]
        _log.setLevel(before[2])


def is_verbose() -> bool:
    return is_set(VERBOSE)


def is_set(variable: str) -> bool:
    """Read an environment variable that is a switch."""
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no")


@contextmanager
def verbosity(verbose: bool) -> Iterator[None]:
    """With `verbose`, print TensorRT's log during the block, also from the processes that it starts."""
    if not verbose or is_verbose():
        yield
        return
    os.environ[VERBOSE] = "1"
    try:
        yield
    finally:
        del os.environ[VERBOSE]


def add_verbose_option(parser: ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="print TensorRT's log")


def add_params_option(parser: ArgumentParser) -> None:
    parser.add_argument("--params", type=Path, default=Path("params.yaml"), help="the settings (default: %(default)s)")


def progress_bar(hidden: bool = False) -> Progress:
    """In a terminal it shows its tasks live; in a command's log, one finished line each."""
    from rich import console, progress  # slow to import

    title = progress.TextColumn("{task.description}", markup=False)
    columns = title, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    screen, is_command = console.Console(stderr=True), _terminal in _log.handlers
    is_hidden = hidden or not (is_command or screen.is_terminal)
    return progress.Progress(*columns, console=screen, transient=not is_command, disable=is_hidden)


def run_command(command: Callable[[], None]) -> NoReturn:
    """Run a command and exit. Faults that the user can fix are printed without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no "→", nor every letter of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports make many objects and little garbage. Collecting it, then and at exit, is a fifth of a short command.
    gc.set_threshold(100_000)
    try:
        with showing(), explaining_os_errors():
            command()
    except PipelineError as error:
        if os.environ.get("TRT_PIPELINE_DEBUG"):
            raise
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    atexit.register(gc.freeze)  # not after an error, whose frozen frames would make onnxsim report leaks
    sys.exit(0)
