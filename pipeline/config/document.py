"""Read a YAML file safely, with the line of every key, and write values for one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from pipeline.errors import SettingsError

MAX_BYTES = 512 * 1024
MAX_VALUES = 200_000
Key = Sequence[str | int]


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = _read(path)
        yaml = YAML(typ="safe", pure=True)
        try:
            self._root: Node | None = yaml.compose(text)
            if self._root is not None:
                self._count(self._root, {})
            self.data: Any = self._root and yaml.constructor.construct_document(self._root)
        except MarkedYAMLError as error:
            raise SettingsError(_explain(path, text, error)) from None
        except RecursionError:
            raise SettingsError(f"{path}: it is nested too deeply. Flatten it.") from None
        except (YAMLError, ValueError, TypeError) as error:
            raise SettingsError(f"{path}: this is not valid YAML: {' '.join(str(error).split())}") from None

    def _count(self, node: Node, sizes: dict[int, int]) -> int:
        """Count the values that a node expands to, without expanding it."""
        if id(node) not in sizes:
            sizes[id(node)] = MAX_VALUES  # what an alias inside its own anchor finds
            children = []
            if isinstance(node, MappingNode):
                children = [part for pair in node.value for part in pair]
            elif isinstance(node, SequenceNode):
                children = node.value
            sizes[id(node)] = 1 + sum(self._count(child, sizes) for child in children)
            if sizes[id(node)] > MAX_VALUES:
                raise SettingsError(
                    f"{self.path}:{node.start_mark.line + 1}: its aliases expand to more than {MAX_VALUES:,} values, "
                    "or without end. Remove the aliases that repeat each other."
                )
        return sizes[id(node)]

    def find(self, key: Key) -> tuple[int, bool]:
        """Return the line of a key, or of its nearest parent, and whether the key itself is there."""
        node, line = self._root, 1
        for part in key:
            entries = []
            if isinstance(node, MappingNode):
                entries = [pair for pair in node.value if pair[0].value == str(part)]
            elif isinstance(node, SequenceNode) and str(part).isdecimal():
                entries = [(item, item) for item in node.value[int(part) :][:1]]
            if not entries:
                return line, False
            line, node = entries[-1][0].start_mark.line + 1, entries[-1][1]
        return line, True

    def has_anchor(self, key: str) -> bool:
        """Whether a top-level key's value has a name that an alias can use."""
        return isinstance(self._root, MappingNode) and any(k.value == key and v.anchor for k, v in self._root.value)

    def message(self, key: Key, problem: str) -> str:
        return f"{self.path}:{self.find(key)[0]}: {'.'.join(map(str, key))}: {problem}"

    def error(self, key: Key, problem: str) -> SettingsError:
        return SettingsError(self.message(key, problem))


def _read(path: Path) -> str:
    if not path.is_file():
        raise SettingsError(f"{path} does not exist. Pass --params, or create a project with `trt-pipeline init DIR`.")
    if path.stat().st_size > MAX_BYTES:
        raise SettingsError(f"{path} is larger than {MAX_BYTES // 1024} KiB. Move bulk data into files of its own.")
    content = path.read_bytes()
    if b"\0" in content:
        raise SettingsError(f"{path}:1: it is saved as UTF-16, or is not text. Save it as UTF-8, which DVC reads.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8, which DVC reads.") from None


def _explain(path: Path, text: str, error: MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    number = mark.line + 1 if mark else 1
    line = "".join(text.splitlines()[number - 1 : number])
    problem = str(error.problem)
    if isinstance(error, DuplicateKeyError):
        problem = problem.split(" with value")[0]
        fix = "Remove or rename one of the two."
    elif "\t" in line:
        fix = "Replace the tab with spaces."
    elif "\\" in line:
        fix = "Inside double quotes a backslash is an escape: use forward slashes, or single quotes."
    elif error.context_mark and error.context_mark.line + 1 < number:
        fix = f"Check the indentation, brackets and quotes from line {error.context_mark.line + 1} on."
    else:
        fix = "Check the indentation, and quote a value that holds ': '."
    return f"{path}:{number}: {line.strip()[:60]!r} is not valid YAML: {problem}. {fix}"


def scalar(value: int | str) -> str:
    """Write a value so that YAML reads the same one back."""
    plain = isinstance(value, int) or (
        re.fullmatch(r"(hf://)?[\w./][\w./-]*", value) and YAML(typ="safe").load(value) == value
    )
    return str(value) if plain else json.dumps(value, ensure_ascii=False)


def flow(values: Iterable[int | str]) -> str:
    return f"[{', '.join(map(scalar, values))}]"
