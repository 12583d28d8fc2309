"""`trt-pipeline resolve`: settle a merge's conflicts in the files that the pipeline writes."""

from __future__ import annotations

import io
import os
import re
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from pipeline import git
from pipeline.console import say
from pipeline.errors import PipelineError
from pipeline.files import write_bytes
from pipeline.project import ownership, tracked
from pipeline.project.layout import Layout
from pipeline.user import modules
from pipeline.workflow.declarations import STEPS

_BASE, _OURS, _THEIRS = ":1", ":2", ":3"
_MARKER = re.compile(rb"^<{7} ", re.MULTILINE)


def run(path: Path) -> None:
    layout = Layout.of(path)
    conflicts = _listed(layout, "--unmerged", ":/")
    sides = {file: [git.show(file, side) or b"" for side in (_OURS, _THEIRS)] for file in conflicts}
    if others := [os.path.relpath(f) for f in conflicts if not all(_is_ours(f, t, layout) for t in sides[f] if t)]:
        raise PipelineError(
            f"Settle the conflicts in {', '.join(others)} first, and `git add` them. Nothing was changed."
        )
    for file in conflicts:
        if file.is_file() and _MARKER.search(file.read_bytes()):  # or it has been settled by hand
            write_bytes(file, _merged_lock(file) if file.suffix == ".lock" else next(filter(None, sides[file])))
    if status := _reproduce(layout):
        sys.exit(status)
    changed = dict.fromkeys([*conflicts, *_listed(layout, "--modified", "--others", "--exclude-standard")])
    ours = [str(file) for file in changed if _is_generated(file, layout)]
    if ours and git.call(layout.root, "--literal-pathspecs", "add", "--all", "--", *ours) is None:
        raise PipelineError("The pipeline's files are settled, and `git add` failed on them. Add them yourself.")
    say("The pipeline's files are settled and staged. Finish with `git commit`, or `git rebase --continue`.")


def _reproduce(layout: Layout) -> int:
    """Fetch the other branch's outputs, so that only the report has to run. No stage of the user's is run or forced."""
    with tracked.repository(modules.repository(layout.root)) as repo:
        fetch = "pull" if repo.config["core"].get("remote") else "checkout"
        named = tracked.stages_of(repo, layout)
        if "plan" not in named:
            raise PipelineError(f"{layout.root} has no DVC pipeline. `trt-pipeline init DIR` creates one.")
        jobs = {job: _target(stage, layout) for title, stage in named.items() if (job := tracked.job_of(title))}
        before = repo.stage.collect(named["plan"].addressing, with_deps=True)
        inputs, plan = [_target(s, layout) for s in before if s != named["plan"]], _target(named["plan"], layout)
    ownership.refuse(ownership.in_the_way(jobs, layout))
    if inputs and tracked.run_dvc(layout, fetch, "--allow-missing", *inputs, asks=False):
        raise PipelineError(
            f"The models are made from the outputs of {', '.join(inputs)}, which DVC cannot check out. If you have "
            "changed those, `dvc commit` them or move them away. Then run this again."
        )
    targets = [jobs[job] for job in sorted(jobs, key=lambda job: list(STEPS).index(job[0]))]
    tracked.run_dvc(layout, fetch, "--allow-missing", "--force", "--quiet", *targets)
    return tracked.run_dvc(layout, "repro", "--single-item", plan, *targets)


def _target(stage: Any, layout: Layout) -> str:
    file = os.path.relpath(stage.path, layout.root)
    return file if file.endswith(".dvc") else f"{file}:{stage.name}"


def _is_ours(file: Path, content: bytes, layout: Layout) -> bool:
    return file in (own.with_suffix(".lock") for own in layout.dvc_files) or ownership.is_ours(file, content, layout)


def _is_generated(file: Path, layout: Layout) -> bool:
    """A file that has been deleted is judged by what git has of it."""
    if file.suffix not in (".lock", ".json", ".md", ".html"):
        return False
    versions = [file.read_bytes()] if file.is_file() else [git.show(file, side) for side in (":0", _OURS, _THEIRS)]
    return any(content and _is_ours(file, content, layout) for content in versions)


def _listed(layout: Layout, *selection: str) -> list[Path]:
    if (listed := git.call(layout.root, "ls-files", "-z", *selection)) is None:
        raise PipelineError(f"{layout.root} is in no git repository, so there is no merge to settle.")
    names = (re.sub(rb"^\d{6} \w+ \d\t", b"", entry) for entry in listed.split(b"\0") if entry)  # after the blob's id
    return list(dict.fromkeys(Path(os.path.normpath(layout.root / os.fsdecode(name))) for name in names))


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
