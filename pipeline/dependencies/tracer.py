"""Learn what the user's code reads, as a compiler's dependency file does. docs/stages.md states the rules for users."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from pipeline.user import modules

Use = Literal["stat", "list", "read", "link", "mtime", "ctime"]
# Who asks: the user's code itself, a library that it called, Python's import system, or none of these.
_Caller = Literal["user", "library", "import", "other"]
_HUB_BRANCH = re.compile(r"models--([^/]+)/refs/([^/]+)$")
_DEVICES = ("/proc", "/sys", "/dev")
_SYSTEM = ("/etc", "/usr", "/lib", "/lib64", "/run", "/var/run", "/var/lib", "/var/cache")
_DOWNLOADS = ((".cache",), (".keras",))  # in the home folder
# These read variables for their caller. The rest of the standard library reads them for itself, as TMPDIR.
_ENVIRON_WRAPPERS = ("os", "posixpath", "ntpath", "string", "collections", "collections.abc", "_collections_abc")
# What cannot be traced, and from whom it counts. Libraries start processes to ask about the machine.
_UNSEEN = {
    "subprocess.Popen": ("starts another process", ("user",)),
    "os.system": ("starts another process", ("user",)),
    "os.fork": ("starts another process", ("user", "library")),
    "socket.connect": ("uses the network", ("user", "library")),
}
# These open files from Rust or C, which raises no audit event.
_READERS = {"safetensors": "safe_open", "h5py": "File"}
# Nothing tells when code reads a file's time from what `stat` gave it. So these names in that code stand for it.
_TIMES: dict[Use, re.Pattern[str]] = {
    "mtime": re.compile(r"getmtime|(?i:st_mtime)"),
    "ctime": re.compile(r"getctime|(?i:st_ctime)|st_birthtime"),
}

_active: list[Trace] = []


@dataclass
class Trace:
    root: Path  # the project, which relative names start from
    top: Path  # the repository
    packages: Collection[str]  # installed ones that count as the user's, because a setting names their functions
    paths: dict[tuple[str, Use], int | None] = field(default_factory=dict)  # as given, and each one's mtime then
    written: set[str] = field(default_factory=set)
    updated: set[str] = field(default_factory=set)  # opened to read and write, as np.memmap does by default
    variables: set[str] = field(default_factory=set)
    unseen: set[str] = field(default_factory=set)  # what the code does that cannot be hashed
    hub_branches: set[tuple[str, str]] = field(default_factory=set)
    _copies_environ: tuple[object, int] | None = None  # the line that last did
    _busy: bool = False
    _earlier_threads: list[threading.Thread] = field(default_factory=threading.enumerate)

    def _is_users(self, frame: FrameType) -> bool:
        return _package(frame) in self.packages or _is_users_file(frame.f_code.co_filename)

    def _caller(self) -> _Caller:
        through_library = False
        for frame in _frames():
            package = _package(frame)
            if self._is_users(frame):
                return "library" if through_library else "user"
            if package in modules.IMPORTERS:
                return "other" if through_library else "import"
            if package in ("pipeline", "huggingface_hub", "linecache"):  # the hub's files go by `revision`
                return "other"
            through_library |= package not in sys.stdlib_module_names
        return "other" if threading.current_thread() in self._earlier_threads else "library"

    def note_path(self, given: Any, use: Use) -> None:
        if self._busy or not isinstance(given, str | bytes | os.PathLike):
            return
        self._busy = True
        try:
            name, caller = os.fsdecode(given), self._caller()
            if found := _HUB_BRANCH.search(Path(name).as_posix()):
                self.hub_branches.add((found[1].replace("--", "/"), found[2]))
            if caller == "import" and name.endswith(".pyc"):
                name = importlib.util.source_from_cache(name)
            path = Path(os.path.abspath(name))  # noqa: PTH100 (links are not followed, as they may be moved)
            if self._counts(path, use, caller) and (caller != "import" or path.exists()):
                name = str(path) if Path(name).is_absolute() else os.path.relpath(path, self.root)
                self.paths.setdefault((name, use), path.stat().st_mtime_ns if path.is_file() else None)
                for time in self._times_asked(use) if caller == "user" else ():
                    for entry in os.listdir(path) if use == "list" else [""]:  # noqa: PTH208
                        self.paths.setdefault((str(Path(name, entry)), time), None)
        except (OSError, ValueError):  # no file can have that name
            pass
        finally:
            self._busy = False

    def _times_asked(self, use: Use) -> list[Use]:
        """Return the times that the user's code may compare. An entry of `os.scandir` gives them unseen."""
        frames = list(_frames())
        own = next(frame for frame in frames if self._is_users(frame))
        if use == "stat":
            text = " ".join(name for frame in frames[: frames.index(own) + 1] for name in frame.f_code.co_names)
        elif use == "list" and own is frames[0] and "scandir" in own.f_code.co_names:
            text = "".join(linecache.getlines(own.f_code.co_filename))
        else:
            return []
        return [time for time, pattern in _TIMES.items() if pattern.search(text)]

    def _counts(self, path: Path, use: Use, caller: _Caller) -> bool:
        if modules.is_installed(path) or any(map(path.is_relative_to, _DEVICES)) or "__pycache__" in path.parts:
            return False
        if caller in ("user", "import"):
            return caller == "user" or (use == "read" and path.suffix == ".py")
        if caller == "other" and use != "read":
            return False
        if path.is_relative_to(self.top):
            return caller == "library" or (path.suffix != ".py" and not path.parent.name.endswith("-info"))
        # Elsewhere libraries read all manner of things for themselves: their caches, and the system's files.
        top = path.relative_to(home).parts[:1] if path.is_relative_to(home := Path.home()) else ()
        in_cache = any(part.startswith("models--") for part in path.parts) or top in _DOWNLOADS
        if in_cache or use in ("stat", "link") or not path.exists():
            return False
        is_weights = path.suffix in (*modules.WEIGHT_SUFFIXES, ".npy", ".npz")
        is_own = any(map(path.is_relative_to, _SYSTEM)) or any(part.startswith(".") for part in top)
        return is_weights or (caller == "library" and not is_own)

    def note_variable(self, name: str | None) -> None:
        """Note a variable that the user's own code asks for. None stands for all."""
        frame = next(f for f in _frames() if f.f_globals.get("__name__") not in _ENVIRON_WRAPPERS)
        # Paths are recorded from `~`, so that another user's clone has the same keys.
        if self._is_users(frame) and all(f.f_code.co_name != "expanduser" for f in _frames()):
            line = frame.f_code, frame.f_lineno
            if name is None:
                self._copies_environ = line
                self.unseen.add("reads the whole environment")
            elif line != self._copies_environ and not name.startswith("DVC_"):
                self.variables.add(name)

    def note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.note_path(arguments[0], "read")
        elif event in ("open", "os.rename", "os.mkdir"):
            updates = event == "open" and arguments[2] & (os.O_RDWR | os.O_CREAT | os.O_TRUNC) == os.O_RDWR
            if isinstance(target := arguments[event == "os.rename"], str | bytes | os.PathLike):
                (self.updated if updates else self.written).add(os.path.abspath(os.fsdecode(target)))  # noqa: PTH100
            if updates:
                self.note_path(target, "read")
        elif event in ("os.listdir", "os.scandir"):
            self.note_path(arguments[0] or ".", "list")
        elif event in _UNSEEN and self._caller() in _UNSEEN[event][1]:
            self.unseen.add(_UNSEEN[event][0])


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code.co_filename != __file__)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.cache
def _is_users_file(name: str) -> bool:
    return Path(name).is_absolute() and not modules.is_installed(Path(name))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _active:
        _active[-1].note_event(event, arguments)


def _before(function: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
    """Wrap a function, so that the active trace hears of each call."""

    @functools.wraps(function)
    def noted(*arguments: Any, **options: Any) -> Any:
        if _active:
            note(_active[-1], *arguments, **options)
        return function(*arguments, **options)

    return noted


def _note_reader(trace: Trace, _: object, *arguments: Any, **options: Any) -> None:
    path = arguments[0] if arguments else options.get("filename", options.get("name"))
    mode = options.get("mode", arguments[1] if len(arguments) > 1 else "r")  # for safetensors, a framework's name
    flags = os.O_WRONLY if mode in ("w", "w-", "x") else os.O_RDWR if mode in ("r+", "a") else os.O_RDONLY
    trace.note_event("open", (path, mode, flags))


class _AfterImport:
    """Hook a reader's class as soon as its package has been imported."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name not in _READERS or not (spec := importlib.machinery.PathFinder.find_spec(name)) or not spec.loader:
            return None
        run = spec.loader.exec_module

        def run_and_hook(module: Any) -> None:
            run(module)
            _hook_reader(module)

        spec.loader.exec_module = run_and_hook  # type: ignore[method-assign]
        return spec


def _hook_reader(module: Any) -> None:
    reader = getattr(module, _READERS[module.__name__])
    own = reader.__init__ if "__init__" in vars(reader) else lambda *arguments, **options: None
    reader.__init__ = _before(own, _note_reader)


@functools.cache
def _install() -> None:
    """Python cannot remove an audit hook, so these all stay, and do nothing while no trace is active."""
    modules.is_installed(Path())  # its first call reads the environment, which a hook must not do
    sys.addaudithook(_audit)
    environ: Any = type(os.environ)
    environ.__getitem__ = _before(environ.__getitem__, lambda trace, _, name: trace.note_variable(os.fsdecode(name)))
    environ.__iter__ = _before(environ.__iter__, lambda trace, _: trace.note_variable(None))
    sys.meta_path.insert(0, _AfterImport())
    for name in _READERS.keys() & sys.modules.keys():
        _hook_reader(sys.modules[name])


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    _install()
    stat = os.stat  # `exists` and its kin raise no audit event
    os.stat = _before(stat, lambda trace, path, **options: options.get("dir_fd") or trace.note_path(path, "stat"))
    readlink = os.readlink  # as `resolve` and `realpath` call it
    os.readlink = _before(readlink, lambda trace, path, **options: trace.note_path(path, "link"))
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):  # shutil asks these
        if stat in able:
            able.add(os.stat)
    _active.append(trace)
    try:
        yield
    finally:
        _active.pop()
        os.stat, os.readlink = stat, readlink
