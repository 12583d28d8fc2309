"""Remember what was worked out from a file until the file changes, so that an idle run reads none of them."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from pipeline.files import cache_folder, hash_file, hash_json, read_json_object, visible_files, write_json
from pipeline.user.python_hash import hash_source

T = TypeVar("T")
# A file changed this recently could change again within one tick of its file system's clock.
_SETTLED_NS = 2_000_000_000


def identity(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


class Memo:
    def __init__(self, root: Path, path: Path | None = None, prepare: Callable[[], None] | None = None) -> None:
        """`root` is the folder of the work. With no `path`, nothing is kept. `prepare` is called before a save."""
        self.root, self._path, self._prepare = root, path, prepare
        self._entries = read_json_object(path) if path else {}
        self._changed = False

    @classmethod
    def in_user_cache(cls) -> Memo:
        """For work in the current folder, with no project."""
        return cls(Path.cwd(), cache_folder() / "memo.json")

    def recall(self, subject: str, state: Any, compute: Callable[[], T], keep: bool = True) -> T:
        """Return the JSON value last computed for a subject, unless its state has changed."""
        known = self.peek(subject)
        if known and known[0] == state:
            return cast(T, known[1])
        value = compute()
        if keep:
            self._entries[subject], self._changed = [state, value], True
        return value

    def peek(self, subject: str) -> list[Any] | None:
        """Return the last state and value of a subject."""
        return self._entries.get(subject)

    def of_file(self, kind: str, path: Path, compute: Callable[[Path], T]) -> T:
        state = identity(path)
        settled = time.time_ns() - max(state[1:3]) > _SETTLED_NS
        return self.recall(f"{kind} {path}", state, lambda: compute(path), keep=settled)

    def digest(self, path: Path, as_code: bool = False) -> str:
        """Hash a file, or the names and contents of all that a folder holds. `as_code` ignores Python's comments."""
        if path.is_dir():
            return hash_json(
                [(file.relative_to(path).as_posix(), self.digest(file, as_code)) for file in visible_files(path)]
            )
        if as_code and path.suffix == ".py":
            return self.of_file("python", path, lambda file: hash_source(file.read_bytes()))
        return self.of_file("bytes", path, hash_file)

    def save(self) -> None:
        if self._changed and self._path:
            if self._prepare:
                self._prepare()
            write_json(self._path, self._entries)
            self._changed = False
