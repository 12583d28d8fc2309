"""The revision of each part of our code that a job runs. A key holds these, so an upgrade reruns only what it must.

A revision changes when a developer says that the part's results can. `scripts/revisions.py` writes the file, and a
test fails when the code changes and nobody has said so.
"""

from __future__ import annotations

import functools
from pathlib import Path

from pipeline.files import read_json
from pipeline.version import __version__

FILE = Path(__file__).with_suffix(".json")


@functools.cache
def _recorded() -> dict[str, str]:
    return dict(read_json(FILE))


def of(module: str) -> str:
    """Any other module of ours, as `validate.compare` can name one, goes by the release."""
    return _recorded().get(module, __version__)
