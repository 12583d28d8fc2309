"""The versions of installed libraries by import name, read from their metadata without importing them."""

from __future__ import annotations

import functools
import sys
from importlib import metadata
from pathlib import Path

from pipeline.dependencies.memo import Memo


class Libraries:
    def __init__(self, memo: Memo, known: dict[str, str] | None = None) -> None:
        """`known` holds the versions on another machine."""
        self.versions = dict(known or {})
        for folder in reversed([Path(entry) for entry in sys.path if entry and known is None]):
            if records := sorted(record.name for record in folder.glob("*.dist-info")):
                self.versions |= memo.recall(f"packages {folder}", records, functools.partial(_scan, folder))

    def version(self, module: str) -> str | None:
        return self.versions.get(module)


def _scan(folder: Path) -> dict[str, str]:
    """Map each module in a folder, and each package with a hyphen in its name, to its version.

    An editable install has no modules here, and so counts as source.
    """
    versions: dict[str, set[str]] = {}
    for record in folder.glob("*.dist-info"):
        distribution = metadata.PathDistribution(record)
        paths = (line.partition(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines())
        modules = {path.split("/")[0].split(".")[0] for path in paths if path.endswith((".py", ".so", ".pyd"))}
        for module in filter(str.isidentifier, modules):
            versions.setdefault(module, set()).add(distribution.version)
        if "-" in (package := record.name.partition("-")[0].replace("_", "-").lower()):
            versions.setdefault(package, set()).add(distribution.version)
    return {module: " ".join(sorted(found)) for module, found in versions.items()}
