"""Follow the imports of Python files without running them."""

from __future__ import annotations

import ast
import importlib.util
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from pipeline.dependencies.libraries import Libraries
from pipeline.dependencies.memo import Memo
from pipeline.errors import PipelineError
from pipeline.user import modules

# Libraries open these from C or Rust, where a stage cannot watch them.
_OPENED_UNSEEN = (".safetensors", ".h5", ".hdf5", ".pt", ".ts", ".tflite", ".pb")
_IMPORT_CALLS = ("import_module", "__import__")


def outline(file: Path, memo: Memo) -> dict[str, Any]:
    """Return a file's `imports`, with their leading dots, the `names` that it may define, and the `weights` files
    that it spells out.
    """
    return memo.of_file("python outline", file, read_outline)


def read_outline(file: Path) -> dict[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(file.read_bytes(), str(file))
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise PipelineError(f"{file}:{line}: this is not valid Python: {getattr(error, 'msg', error)}.") from None
    imports, names, weights = set(), set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (f"{node.module}." if node.module else "")
            imports |= {base + alias.name for alias in node.names}
        elif isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(_IMPORT_CALLS):
            imports |= {a.value for a in node.args[:1] if isinstance(a, ast.Constant) and isinstance(a.value, str)}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(_OPENED_UNSEEN):
            weights.add(node.value)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
    return {"imports": sorted(imports), "names": sorted(names), "weights": sorted(weights)}


def _files_of(name: str, folders: Iterable[Path]) -> list[Path]:
    """Return the files that importing a dotted name runs: each package's, and the module's."""
    found = []
    for part in name.split("."):
        places = [folder / part for folder in folders]
        forms = (
            p
            for place in places
            for p in (place / "__init__.py", *(Path(f"{place}{s}") for s in (*EXTENSION_SUFFIXES, ".py")))
        )
        file = next(filter(Path.is_file, forms), None)
        if file:
            found.append(file)
            folders = [file.parent] if file.name == "__init__.py" else []
        else:
            folders = list(filter(Path.is_dir, places))  # a namespace package
    return found


@dataclass
class UserCode:
    """The user's files that some entry points reach, and the libraries that those import."""

    memo: Memo
    installed: Libraries
    folders: list[Path]
    files: set[Path] = field(default_factory=set)
    libraries: set[str] = field(default_factory=set)

    def add_file(self, file: Path) -> None:
        if file in self.files:
            return
        self.files.add(file)
        if file.suffix != ".py":
            return
        folder, name = modules.module_name(file)
        self._add_files(_files_of(name, [folder]))
        for imported in outline(file, self.memo)["imports"]:
            level = len(imported) - len(imported.lstrip("."))
            if not level:
                self.add_module(imported)
            elif level <= len(file.parents):
                self._add_files(_files_of(imported[level:], [file.parents[level - 1]]))

    def add_module(self, name: str) -> None:
        top = name.partition(".")[0]
        if top == "pipeline":
            return
        if _files_of(top, self.folders):
            self._add_files(_files_of(name, self.folders))
        elif self.installed.version(top):
            self.libraries.add(top)
        elif top not in sys.stdlib_module_names:
            found = _files_of(name, [*self.folders, *_elsewhere(top)])
            self._add_files(found)
            if not found:
                self.libraries.add(top)  # not installed here, though it may be where the plan was recorded

    def _add_files(self, files: list[Path]) -> None:
        for file in files:
            if not modules.is_installed(file.resolve()):
                self.add_file(file)


def _elsewhere(top: str) -> list[Path]:
    """Return the folders from which PYTHONPATH or an editable install provides a module."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).parent for place in places if place]
