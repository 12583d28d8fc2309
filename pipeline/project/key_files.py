"""Write the keys to stages/, where DVC and reviewers see them change."""

from __future__ import annotations

from pipeline.files import write_json
from pipeline.project import ownership
from pipeline.project.layout import Layout, whole
from pipeline.workflow.key import Key


def save(key: Key, layout: Layout) -> None:
    write_json(layout.key(key.stage, key.name), key.to_json())
    if "/" in key.name:
        list_parts(layout, key.stage, whole(key.name))


def list_parts(layout: Layout, stage: str, name: str) -> None:
    """Write the file that DVC's stage depends on, so that it changes with the key of any part."""
    keys = (layout.recorded(stage, part) for part in planned(layout, stage) if whole(part) == name)
    write_json(layout.key(stage, name), {"parts": {key.name: key.digest for key in keys if key}})


def planned(layout: Layout, stage: str) -> list[str]:
    """Return the names that have a key. The file of a name that has parts only lists theirs."""
    names = [
        file.relative_to(layout.keys / stage).as_posix().removesuffix(".json") for file in ownership.keys(layout, stage)
    ]
    return sorted(set(names) - {whole(name) for name in names if "/" in name})
