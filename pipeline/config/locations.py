"""The ways that a setting can point at code or a file."""

from __future__ import annotations

import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

_FUNCTION = re.compile(r"(?P<module>.+\.py|[^\W\d][\w.]*):(?P<name>[^\W\d][\w.]*)")
_HUB = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<file>.+))?")


@dataclass(frozen=True)
class Function:
    """`models/net.py:build`, or `package.module:build`."""

    module: str
    name: str

    @property
    def in_file(self) -> bool:
        return self.module.endswith(".py")

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


@dataclass(frozen=True)
class HubModel:
    """`hf://owner/name`, or one file of it: `hf://owner/name/onnx/model.onnx`."""

    repo: str
    file: str | None


def function(text: str) -> Function | None:
    found = _FUNCTION.fullmatch(text)
    return Function(found["module"], found["name"]) if found else None


def is_pretrained(text: str, root: Path = Path()) -> bool:
    """Whether a source is a whole model of Transformers: on the hub, or in a folder."""
    hub = hub_model(text)
    if hub:
        return not hub.file
    folder = root / text
    if not (folder / "config.json").is_file() or (folder / "saved_model.pb").exists():
        return False
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def hub_model(text: str) -> HubModel | None:
    found = _HUB.fullmatch(text)
    return HubModel(found["repo"], found["file"]) if found else None


def is_ultralytics(path: Path) -> bool:
    """Whether a file is a checkpoint that holds one of Ultralytics' models. Nothing of it is run."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return any(b"cultralytics.nn.tasks\n" in archive.read(name) for name in pickles)
    except (OSError, zipfile.BadZipFile):
        return False
