"""Make sure that DVC runs `plan` only after it has produced or fetched the files that `plan` hashes."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from pipeline.config.document import Document
from pipeline.errors import PipelineError, summary
from pipeline.plan.layout import Layout
from pipeline.plan.memo import Memo, identity
from pipeline.user import modules

_SUBJECT = "dvc outputs"


def check_plan_deps(layout: Layout, paths: Iterable[str], memo: Memo) -> None:
    dvc_file = layout.root / "dvc.yaml"
    top = modules.repository(layout.root)
    if not dvc_file.is_file() or not (top / ".dvc").is_dir():
        return
    shown = Path(os.path.relpath(dvc_file))
    listed = memo.of_file("plan deps", dvc_file, lambda _: _plan_deps(shown))
    if listed is None:
        return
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
            f"leave the engine stale. Change the line to:\n    deps: [{', '.join([*listed, *missing])}]",
        )


def _plan_deps(dvc_file: Path) -> list[str] | None:
    try:
        return list(map(str, Document(dvc_file).data["stages"]["plan"].get("deps") or []))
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


def _ask_dvc(top: Path, layout: Layout) -> list[str]:
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.ERROR)
    try:
        with Repo(str(top)) as repo:
            outputs = [Path(output.fs_path) for output in repo.index.outs if output.protocol == "local"]
    except Exception as error:
        raise PipelineError(f"DVC cannot read this repository's pipelines: {summary(error)}") from None
    ours = (layout.artifacts, layout.keys, layout.metrics)
    return [str(path) for path in outputs if not any(path.is_relative_to(own) for own in ours)]
