"""Put an engine into a folder that may hold the user's files too. Only what a manifest of ours lists is replaced."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pipeline.errors import EngineError, SettingsError
from pipeline.files import copy_files, hash_file, read_json_object
from pipeline.results import FAILED, VERDICT
from pipeline.runtime.manifest import FILE_NAME, Manifest

_USUAL_FILES = (FILE_NAME, VERDICT, "model.engine", "model.pt2")
_NAMED_FILES = 8


def check(folder: Path) -> None:
    """Refuse a wrong folder before the work."""
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise SettingsError(f"output_dir: {folder} is a file, or is inside one. Give a folder.")
    if not os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK):
        raise SettingsError(f"output_dir: {folder} is not writable. Choose another folder.")
    refuse_overwriting(folder, _USUAL_FILES, _own_files(folder))


def holds_a_good_engine(folder: Path) -> bool:
    return (manifest := _manifest(folder)) is not None and manifest.verdict.get("status") != FAILED


def publish(built: Path, folder: Path, name: str) -> None:
    """The manifest comes last. Until then, the old one's hashes keep a half-replaced engine from loading."""
    old = _own_files(folder)
    (manifest := replace(Manifest.load(built), name=name)).save(built)
    new = [manifest.file, *manifest.files, VERDICT, FILE_NAME]
    refuse_overwriting(folder, new, old, built)
    copy_files({folder / file: built / file for file in new})
    for file in old.difference(new):
        if (folder / file).resolve().is_relative_to(folder.resolve()):
            (folder / file).unlink()


def remove(folder: Path) -> None:
    """Remove an engine's own files, and its folder if nothing else is in it."""
    for file in sorted(_own_files(folder), key=lambda name: name == FILE_NAME):
        if (folder / file).resolve().is_relative_to(folder.resolve()):
            (folder / file).unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def listed_files(folder: Path, manifest: Manifest) -> set[str]:
    """Return the files that are still as a manifest describes them."""
    hashes = {manifest.file: manifest.hashes.get("engine"), **manifest.files}
    return {name for name, digest in hashes.items() if (folder / name).is_file() and hash_file(folder / name) == digest}


def refuse_overwriting(folder: Path, names: Iterable[str], own: set[str], built: Path | None = None) -> None:
    """A file that is the same as its replacement in `built` is not lost."""

    def is_in_the_way(name: str) -> bool:
        if (path := folder / name).is_file():
            return name not in own and not (built and hash_file(built / name) == hash_file(path))
        return os.path.lexists(path) or any((folder / part).is_file() for part in Path(name).parents)

    if found := sorted(filter(is_in_the_way, names)):
        listed = ", ".join(found[:_NAMED_FILES]) + ", …" * (len(found) > _NAMED_FILES)
        raise SettingsError(
            f"{folder} holds {listed}, and no manifest of ours says that it may be replaced. "
            "Choose another folder, or remove it."
        )


def _manifest(folder: Path) -> Manifest | None:
    try:
        return Manifest.load(folder)
    except (EngineError, IsADirectoryError):
        return None


def _own_files(folder: Path) -> set[str]:
    if not (manifest := _manifest(folder)):
        return set()
    has_verdict = read_json_object(folder / VERDICT).get("hashes") == manifest.hashes
    return {FILE_NAME, *[VERDICT] * has_verdict, *listed_files(folder, manifest)}
