"""`trt-pipeline resolve`: settle a merge's conflicts in the files that the pipeline writes."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from pipeline import git
from pipeline.console import say
from pipeline.errors import PipelineError
from pipeline.files import write_bytes
from pipeline.plan import tracked
from pipeline.plan.layout import Layout
from pipeline.stages.runner import layout_of
from pipeline.user import modules

_BASE, _OURS, _THEIRS = ":1", ":2", ":3"


def run(params: Path) -> None:
    layout = layout_of(params)
    locks = [file.with_suffix(".lock") for file in layout.dvc_files]
    generated = [*locks, layout.keys, *layout.reports]
    conflicts = _conflicts(layout)
    if others := [os.path.relpath(f) for f in conflicts if not any(map(f.is_relative_to, generated))]:
        raise PipelineError(
            f"Settle the conflicts in {', '.join(others)} first, and `git add` them. Nothing was changed."
        )
    for file in conflicts:
        if content := _merged_lock(file) if file in locks else git.show(file, _OURS) or git.show(file, _THEIRS):
            write_bytes(file, content)
    with tracked.repository(modules.repository(layout.root)) as repo:
        fetch = "pull" if repo.config["core"].get("remote") else "checkout"
    # The other branch's outputs come from DVC's cache or remote, so that only the report has to run.
    tracked.run_dvc(layout, fetch, "dvc.yaml", "--allow-missing", "--force", "--quiet")
    status = tracked.run_dvc(layout, "repro")
    if not status:
        git.call(layout.root, "add", "--all", "--", *(str(path) for path in generated if path.exists()))
        say("The pipeline's files are settled and staged. Finish with `git commit`, or `git rebase --continue`.")
    sys.exit(status)


def _conflicts(layout: Layout) -> list[Path]:
    if (listed := git.call(layout.root, "diff", "--name-only", "--diff-filter=U", "-z")) is None:
        raise PipelineError(f"{layout.root} is in no git repository, so there is no merge to settle.")
    top = Path(os.fsdecode(git.call(layout.root, "rev-parse", "--show-toplevel") or b"").rstrip("\n"))
    return [top / os.fsdecode(name) for name in listed.split(b"\0") if name]


def _merged_lock(file: Path) -> bytes:
    """Take each stage from the side that has changed it. Where both have, DVC runs it again anyway."""
    yaml = YAML()
    base, ours, theirs = (yaml.load(git.show(file, side) or b"stages: {}") for side in (_BASE, _OURS, _THEIRS))
    stages: dict[str, Any] = ours["stages"]
    for name, entry in theirs["stages"].items():
        if stages.get(name) == base["stages"].get(name):
            stages[name] = entry
    yaml.dump({**theirs, **ours}, merged := io.BytesIO())
    return merged.getvalue()
