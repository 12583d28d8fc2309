"""Ask DVC what it tracks, and what it would run. It must produce or fetch a file before `plan` hashes it."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.config.document import Document, flow
from pipeline.dependencies.memo import Memo, identity
from pipeline.errors import PipelineError, summary
from pipeline.project.layout import Layout
from pipeline.user import modules
from pipeline.workflow.declarations import ALL, STEPS
from pipeline.workflow.key import JobId

_SUBJECT = "dvc outputs"


def _plan_file(layout: Layout, memo: Memo) -> tuple[Path, list[str]] | None:
    """Return the dvc.yaml that holds `plan`, and that stage's deps."""
    for file in layout.dvc_files:
        if file.is_file() and (listed := memo.of_file("plan deps", file, _plan_deps)) is not None:
            return Path(os.path.relpath(file)), listed
    return None


def check_plan_deps(layout: Layout, paths: Iterable[str], memo: Memo) -> None:
    top = modules.repository(layout.root)
    if not (top / ".dvc").is_dir() or not (found := _plan_file(layout, memo)):
        return
    shown, listed = found
    deps = [_absolute(layout.root / dep) for dep in listed]
    needed = [_absolute(layout.root / path) for path in paths]
    outside = [path for path in needed if not any(path.is_relative_to(dep) for dep in deps)]
    if not outside:
        return
    missing = sorted(
        {
            Path(os.path.relpath(output, layout.root)).as_posix()
            for output in _outputs(top, layout, memo)
            if any(path.is_relative_to(output) or output.is_relative_to(path) for path in outside)
            and not any(output.is_relative_to(dep) or dep.is_relative_to(output) for dep in deps)
        }
    )
    if missing:
        raise Document(shown).error(
            ["stages", "plan", "deps"],
            f"DVC produces or tracks {', '.join(missing)}, and could do so after the plan has hashed it, which would "
            f"leave the engine stale. Change the line to:\n    {deps_line([*listed, *missing])}",
        )


def deps_line(paths: Iterable[str]) -> str:
    """Write `deps` for dvc.yaml, where a bare ${ would start a template."""
    return "deps: " + flow(path.replace("${", r"\${") for path in paths)


def _plan_deps(dvc_file: Path) -> list[str] | None:
    try:
        deps = Document(Path(os.path.relpath(dvc_file))).data["stages"]["plan"].get("deps") or []
        return [str(dep).replace(r"\${", "${") for dep in deps]
    except (KeyError, TypeError, AttributeError):
        return None


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _outputs(top: Path, layout: Layout, memo: Memo) -> list[Path]:
    """Return all that DVC produces or tracks. Asking DVC takes a second, so the answer is kept."""
    before = memo.peek(_SUBJECT)
    skipped = {str(layout.artifacts), str(layout.keys), *(before[1] if before else ())}
    state = []
    for folder, folders, files in os.walk(top):
        folders[:] = (
            []
            if "pyvenv.cfg" in files
            else sorted(f for f in folders if f[0] != "." and f"{folder}{os.sep}{f}" not in skipped)
        )
        if "dvc.yaml" in files:  # its templates can read any parameter file beside it
            chosen = [name for name in files if name.endswith((".dvc", ".yaml", ".yml", ".json", ".toml"))]
        else:
            chosen = [name for name in files if name.endswith(".dvc")]
        state += [[folder, name, *identity(Path(folder, name))] for name in sorted(chosen)]
    return list(map(Path, memo.recall(_SUBJECT, state, lambda: _ask_dvc(top, layout))))


@contextmanager
def repository(top: Path) -> Iterator[Any]:
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.ERROR)
    try:
        with Repo(str(top)) as repo:
            yield repo
    except (PipelineError, OSError):
        raise
    except Exception as error:
        raise PipelineError(f"DVC cannot use this repository: {summary(error)}") from error


def _ask_dvc(top: Path, layout: Layout) -> list[str]:
    with repository(top) as repo:
        outputs = [Path(output.fs_path) for output in repo.index.outs if output.protocol == "local"]
    ours = (layout.artifacts, layout.keys, layout.reports)
    return [str(path) for path in outputs if not any(path.is_relative_to(own) for own in ours)]


def stages_of(repo: Any, layout: Layout) -> dict[str, Any]:
    """Return DVC's stages of this project, by name."""
    return {stage.name: stage for stage in repo.index.stages if Path(stage.path) in layout.dvc_files}


def is_running_us() -> bool:
    """Whether `dvc repro` started this process. Without DVC, dvc.lock is left alone."""
    return bool(os.environ.get("DVC_STAGE"))


def record_plan_again(layout: Layout) -> None:
    """Update the hash of stages/ in dvc.lock after a job has added to its key, or the next run would."""
    with repository(modules.repository(layout.root)) as repo:
        plan = stages_of(repo, layout).get("plan")
        if plan and all(output.hash_info for output in plan.outs):
            plan.save_outs()
            plan.dump(update_pipeline=False)


def job_of(title: str) -> JobId | None:
    """Return the job that a DVC stage of this name runs, if it is one of ours."""
    kind, _, name = title.partition("@")
    return (kind, name or ALL) if kind in STEPS else None


def changed_stages(layout: Layout) -> tuple[dict[JobId, str | None], dict[str, str]]:
    """Return why DVC's records would make it run each of our jobs, and each stage of the user's before `plan`.

    A job that is current has None. With no DVC pipeline there are no jobs.
    """
    dvc_file, top = layout.root / "dvc.yaml", modules.repository(layout.root)
    ours: dict[JobId, str | None] = {}
    upstream: dict[str, str] = {}
    if not dvc_file.is_file() or not (top / ".dvc").is_dir():
        return ours, upstream
    with repository(top) as repo:
        own = stages_of(repo, layout)
        before = repo.stage.collect(own["plan"].addressing, with_deps=True) if "plan" in own else ()
        changed = repo.status([stage.addressing for stage in (*before, *own.values())])
        for stage in before:
            if stage != own["plan"] and stage.addressing in changed:
                upstream[stage.addressing] = _in_words(changed[stage.addressing])
        for title, stage in own.items():
            if job := job_of(title):
                ours[job] = "dvc.lock does not record its output" if stage.addressing in changed else None
    return ours, upstream


def _in_words(changes: list[Any]) -> str:
    texts = []
    for change in changes:
        files = {} if isinstance(change, str) else {k: v for group in change.values() for k, v in group.items()}
        texts += [f"{path} {'changed' if isinstance(how, dict) else how}" for path, how in files.items()] or [change]
    return "; ".join(texts)


def run_dvc(layout: Layout, *arguments: str, asks: bool = True) -> int:
    """Run a command of DVC's in the project, with this Python, and return its exit code."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    command, stdin = [sys.executable, "-m", "dvc", *arguments], None if asks else subprocess.DEVNULL
    environment = {**os.environ, "PATH": path}
    return subprocess.run(command, cwd=layout.root, env=environment, stdin=stdin, check=False).returncode
