"""Clear away what is left of a model or an engine that has been renamed or removed."""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection

from pipeline.console import say
from pipeline.project import ownership, tracked
from pipeline.project.layout import Layout, whole
from pipeline.workflow.declarations import STEPS
from pipeline.workflow.key import JobId
from pipeline.workflow.stamps import STAMP

_LOCKED_JOB = re.compile(r"^  (\w+)@(.+):$", re.MULTILINE)


def set_aside(planned: Collection[JobId], layout: Layout) -> None:
    """Move their outputs to artifacts/removed, as DVC's cache need not have them, and drop them from dvc.lock."""
    names = set()
    for stage in (name for name, stage in STEPS.items() if stage.per != "project"):
        top = layout.output(stage, "*").parent
        of_parts = [s for s in top.glob(f"*/*/{STAMP}") if not (s.parents[1] / s.name).exists()]
        for stamp in [*top.glob(f"*/{STAMP}"), *of_parts]:
            name = stamp.parent.relative_to(top).as_posix()
            if (stage, name) not in planned and stamp not in ownership.unstamped(stamp.parent):
                place = layout.removed / stamp.parent.relative_to(layout.artifacts)
                ownership.refuse(ownership.unstamped(place))
                shutil.rmtree(place, ignore_errors=True)
                place.parent.mkdir(parents=True, exist_ok=True)
                stamp.parent.rename(place)
                names.add(name)
                if "/" in name and not any(stamp.parents[1].iterdir()):
                    stamp.parents[1].rmdir()
    if names:
        say(f"No longer in the settings, and moved to artifacts/removed: {', '.join(sorted(names))}.")
    lock = layout.root / "dvc.lock"
    if tracked.is_running_us() and lock.is_file():
        jobs = _LOCKED_JOB.findall(lock.read_text(encoding="utf-8"))
        known = {(stage, whole(name)) for stage, name in planned}
        if gone := [f"{stage}@{name}" for stage, name in jobs if stage in STEPS and (stage, name) not in known]:
            from dvc.utils.serialize import modify_yaml

            with modify_yaml(str(lock)) as content:
                for title in gone:
                    del content["stages"][title]
