"""Lines for the terminal. They are plain text, so that users' names are never read as markup."""

import sys


def say(message: str) -> None:
    print(message, flush=True)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)
