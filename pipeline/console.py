"""What commands share on the terminal. Lines are plain text, so that users' names are never read as markup."""

from __future__ import annotations

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def say(message: str) -> None:
    print(message, flush=True)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def add_params_option(parser: ArgumentParser) -> None:
    parser.add_argument("--params", type=Path, default=Path("params.yaml"), help="the settings (default: %(default)s)")


def progress_bar(hidden: bool = False) -> Progress:
    """In a terminal it shows its tasks live; in a log, one finished line each."""
    from rich import console, progress  # slow to import

    title = progress.TextColumn("{task.description}", markup=False)
    columns = title, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    return progress.Progress(*columns, console=console.Console(stderr=True), disable=hidden)
