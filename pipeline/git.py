"""Ask git about the repository that holds a folder."""

import subprocess
from pathlib import Path

from pipeline.errors import PipelineError


def call(folder: Path, *arguments: str) -> bytes | None:
    """Return what a command prints, or None if it fails."""
    try:
        result = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    except FileNotFoundError:
        raise PipelineError("git is not on PATH. Install it.") from None
    return None if result.returncode else result.stdout


def commit_of(folder: Path, revision: str) -> str | None:
    found = call(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return found.decode().strip() if found else None


def show(file: Path, version: str) -> bytes | None:
    """Return a file as a commit has it, or as one side of a merge does (`:1`, `:2`, `:3`)."""
    folder = next(folder for folder in file.parents if folder.is_dir())
    return call(folder, "cat-file", "blob", f"{version}:./{file.relative_to(folder).as_posix()}")
