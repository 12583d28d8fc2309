"""What commands share on the terminal. Lines are plain text, so that users' names are never read as markup."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress

VERBOSE = "TRT_PIPELINE_VERBOSE"


def say(message: str) -> None:
    print(printable(message), flush=True)


def warn(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr, flush=True)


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
    """In a terminal it shows its tasks live; in a log, one finished line each."""
    from rich import console, progress  # slow to import

    title = progress.TextColumn("{task.description}", markup=False)
    columns = title, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    return progress.Progress(*columns, console=console.Console(stderr=True), disable=hidden)
