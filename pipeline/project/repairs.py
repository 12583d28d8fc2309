"""Keep in repairs/, for git, what `validate` has found on a GPU."""

from __future__ import annotations

from pipeline.console import say
from pipeline.errors import SettingsError, summary
from pipeline.files import copy_file, read_json_object
from pipeline.project import ownership
from pipeline.project.layout import Layout
from pipeline.results import VERDICT, RecordedRepair
from pipeline.workflow.declarations import Uses
from pipeline.workflow.stamps import RECORDED_REPAIR, REPAIRED


def recorded(layout: Layout, engine: str) -> Uses:
    if not (file := layout.root / (name := RECORDED_REPAIR.format(engine))).is_file():
        return Uses()
    try:
        RecordedRepair.load(file)
    except ValueError as error:
        raise SettingsError(f"{name} is damaged ({summary(error, 2)}). Restore it from git, or delete it.") from None
    return Uses({name: layout.memo.digest(file, as_code=True)})


def keep(layout: Layout, engine: str) -> None:
    """Write an engine's record, or remove one that a GPU no longer needs."""
    validated, file = layout.output("validate", engine), layout.root / (name := RECORDED_REPAIR.format(engine))
    if read_json_object(validated / VERDICT).get("checked_on") != "gpu":
        return
    found, is_ours = validated / REPAIRED / RecordedRepair.FILE, ownership.is_our_file(file, layout)
    if not found.is_file():
        if is_ours:
            file.unlink()
    elif not is_ours or file.read_bytes() != found.read_bytes():
        ownership.refuse([file] * (file.exists() and not is_ours))
        copy_file(found, file)
        say(f"{engine} was repaired on the GPU. Commit {name}, so that a machine with none builds the same graph.")
