"""Import and call the user's functions, and report their failures without our own frames."""

import functools
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.config import locations
from pipeline.errors import PipelineError, suggest, summary
from pipeline.user import modules, seeds


@contextmanager
def project_context(root: Path, functions: list[str]) -> Iterator[None]:
    """Work in the project's folder with its code importable, and leave no trace of that afterwards."""
    folder, path, bytecode, loaded = Path.cwd(), list(sys.path), sys.dont_write_bytecode, set(sys.modules)
    folders = modules.search_path(root, [found for text in functions if (found := locations.function(text))])
    os.chdir(root)
    sys.path[:0] = map(str, folders)
    sys.dont_write_bytecode = True  # a __pycache__ would change the hash that DVC records for `models/`
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in set(sys.modules) - loaded:
            file = module_file(sys.modules[name])
            if file and any(file.is_relative_to(f) for f in folders) and not modules.is_installed(file):
                del sys.modules[name]
        os.chdir(folder)
        sys.path[:], sys.dont_write_bytecode = path, bytecode


def module_file(module: object) -> Path | None:
    """Return a module's file without waking a lazy module."""
    file = object.__getattribute__(module, "__dict__").get("__file__") if isinstance(module, ModuleType) else None
    return Path(file) if isinstance(file, str) and Path(file).is_absolute() else None


@contextmanager
def blaming(what: str, advice: str = "") -> Iterator[None]:
    """Turn an exception in the user's code or a framework into a message with the user's own lines."""
    try:
        yield
    except PipelineError:
        raise
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).is_file() and not modules.is_installed(Path(frame.filename).resolve())
        ]
        lines = "".join(f"\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-4:])
        if isinstance(error, ModuleNotFoundError):
            advice = f"Install the package that provides '{error.name}', or put that module beside the file."
        raise PipelineError(f"{what} failed with {summary(error)}{lines}\n{advice}".rstrip()) from error


def load(text: str) -> Any:
    """Return the object that `file.py:name` or `package.module:name` names. Call it in `project_context`."""
    function = locations.function(text)
    assert function, text
    with blaming(f"Importing {function.module}"):
        if function.in_file:
            module = _import_file(Path(function.module).resolve())
        else:
            module = importlib.import_module(function.module)
    try:
        found = functools.reduce(getattr, function.name.split("."), module)
    except AttributeError:
        public = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise PipelineError(f"{function.module} has no '{function.name}'. {suggest(function.name, public)}") from None
    if not callable(found):
        raise PipelineError(f"{text} is a {type(found).__name__}. Name a function.")
    return found


def call(text: str, args: dict[str, Any] | list[Any]) -> Any:
    seeds.seed_every_framework()
    function = load(text)
    with blaming(text):
        return function(**args) if isinstance(args, dict) else function(*args)


def _import_file(file: Path) -> ModuleType:
    """Import a file under its natural name, or under one of its own where another module has that."""
    folder, name = modules.module_name(file)
    if all(part.isidentifier() for part in name.split(".")):
        top = name.partition(".")[0]
        spec = importlib.util.find_spec(top)
        if spec and spec.origin and Path(spec.origin).resolve() in (file, folder / top / "__init__.py"):
            return importlib.import_module(name)
    name = f"_user_{file.parent.name}_{file.stem}".replace(".", "_")
    if name not in sys.modules or module_file(sys.modules[name]) != file:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
