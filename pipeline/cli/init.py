"""`trt-pipeline init`: create a project, and overwrite nothing."""

import os
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

from ruamel.yaml import YAML

from pipeline.cli import entries
from pipeline.config.document import Document
from pipeline.console import say, warn
from pipeline.errors import PipelineError
from pipeline.project import ownership, tracked
from pipeline.project.layout import Layout
from pipeline.user import modules
from pipeline.workflow.declarations import ALL, STEPS

_PLAN_DEPS = "deps: [models]"


def template(name: str) -> str:
    return (resources.files("pipeline.cli") / "template" / name).read_text(encoding="utf-8")


def _apart(stages: str) -> dict[str, str]:
    """Give `plan` a dvc.yaml of its own."""
    heading, _, rest = stages.partition("stages:\n")
    plan, _, others = rest.partition("\n\n")
    return {
        "plan/dvc.yaml": f"stages:\n{plan}\n    wdir: ..\n",
        "dvc.yaml": heading.replace("here is the plan's `deps`", "is `deps` in plan/dvc.yaml") + f"stages:\n{others}",
    }


def run(folder: Path, model: Path | str | None, large: bool = False, data: Path | None = None) -> None:
    if data and not model:
        raise PipelineError("--data gives a model's samples. Name the model too, with --from.")
    root = folder.resolve()
    _refuse_other_pipeline(folder)
    files = {"dvc.yaml": template("dvc.yaml"), ".gitignore": "/artifacts/\n__pycache__/\n"}
    if (folder / "params.yaml").exists():
        if model:
            raise PipelineError(
                f"{folder / 'params.yaml'} exists, and is never overwritten. Add this to it:\n\n"
                f"{entries.describe(model, root, data).text}"
            )
    elif model:
        described = entries.describe(model, root, data)
        files |= {"params.yaml": described.text, **described.files}
        # Listed whether or not DVC tracks it yet, so that it is never hashed before it is produced or pulled.
        files["dvc.yaml"] = files["dvc.yaml"].replace(_PLAN_DEPS, tracked.deps_line(["models", *described.deps]))
    else:
        files |= {"params.yaml": template("params.yaml"), "models/example.py": template("example.py")}
    if not any(name.startswith("models/") for name in files) and not any((folder / "models").glob("*")):
        files["models/.gitkeep"] = ""
    if large:
        if (folder / "dvc.yaml").exists():
            raise PipelineError(
                f"{folder / 'dvc.yaml'} exists, and is never overwritten. Move its `plan` stage to plan/dvc.yaml, "
                "and add `wdir: ..` to it."
            )
        files |= _apart(files["dvc.yaml"])
    if "params.yaml" in files:
        _refuse_files_in_the_way(files["params.yaml"], folder)
    _set_up_repository(root)
    for name, text in files.items():
        path = folder / name
        if path.exists() or path.is_symlink():
            say(f"Kept    {path}")
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="\n")
        say(f"Created {path}")
    if (folder / "pipeline.py").exists() or (folder / "pipeline" / "__init__.py").exists():
        warn(
            f"{folder} has a module named `pipeline`, which hides ours. "
            "Use a folder of its own: `trt-pipeline init deploy`."
        )
    say(f"Next: {'' if root == Path.cwd() else f'cd {folder} && '}dvc repro")


def _refuse_other_pipeline(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise PipelineError(f"{folder} is a file. Give a folder.")
    dvc_file, params = folder / "dvc.yaml", folder / "params.yaml"
    other = (
        dvc_file if dvc_file.exists() and "-m pipeline.stages." not in dvc_file.read_text(encoding="utf-8") else None
    )
    if not other and params.exists() and not Document(params).find(["engines"])[1]:
        other = params
    if other:
        raise PipelineError(
            f"{other} belongs to another pipeline, and is left alone. Put this one in a folder beside it, from which "
            f"it can read ../ paths and import your code: trt-pipeline init {folder / 'deploy'}"
        )


def _refuse_files_in_the_way(params: str, folder: Path) -> None:
    settings = YAML(typ="safe").load(params)
    names = {"model": settings["models"], "engine": settings["engines"], "project": [ALL]}
    jobs = [(stage, name) for stage, spec in STEPS.items() for name in names[spec.per]]
    advice = f"Nothing was created. Give the project a folder of its own: trt-pipeline init {folder / 'deploy'}"
    ownership.refuse(ownership.in_the_way(jobs, Layout(folder.resolve())), advice)


def _set_up_repository(root: Path) -> None:
    top = modules.repository(root)
    has_git, has_dvc = (top / ".git").exists(), (top / ".dvc" / "config").exists()
    if not has_git and not has_dvc and not shutil.which("git"):
        raise PipelineError("DVC needs git, which is not on PATH. Install git and run this again.")
    root.mkdir(parents=True, exist_ok=True)
    if not has_git and not has_dvc:
        _call(["git", "init", "--quiet"], top)
        say(f"Created a git repository in {os.path.relpath(top)}")
    if not has_dvc:
        _call([sys.executable, "-m", "dvc", "init", "--quiet"], top)
        say(f"Set up DVC in {os.path.relpath(top)}")


def _call(command: list[str], folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise PipelineError(f"`{' '.join(command)}` failed in {folder}: {result.stderr.strip()}")
