"""The project in this repository, from a copy that has no git history, as a ZIP download gives it."""

import shutil
import sys
from pathlib import Path

import pytest
from support import GOOD, REPOSITORY, Project, shell, stages_run

from pipeline.files import visible_files

pytest.importorskip("tensorflow")
FILES = ("Makefile", "pyproject.toml", "constraints.txt", "params.yaml", "dvc.yaml", ".gitignore", ".dvc/config")


def download(folder):
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / name)
    shutil.copytree(REPOSITORY / "models", folder / "models")
    return Project(folder)


def make_repro(project, **options):
    """Run `make repro` with this environment in place of a new one."""
    venv = project.root / ".venv"
    if not venv.exists():
        venv.symlink_to(Path(sys.executable).parents[1])
    return shell("make", "--old-file", ".venv/.for-repro", "repro", cwd=project.root, **options)


@pytest.mark.engine_or_graph
def test_make_repro_builds_four_engines(tmp_path):
    project = download(tmp_path / "first")
    make_repro(project)
    engines = project.metrics["engines"]
    assert len(engines) == 4
    for entry in engines.values():
        assert (entry["status"], entry["samples"]) == (GOOD, 360)
        assert entry["source_accuracy"] > 0.96
        assert entry["accuracy"] == pytest.approx(entry["source_accuracy"], abs=0.003)
        assert entry["precision"] == "fp32" or (entry["low_precision_nodes"] > 5 and not entry["fp32_nodes"])
    assert stages_run(make_repro(project)) == {"plan"}


@pytest.mark.slow
def test_any_folder_gives_the_same_bytes(tmp_path):
    project, other = download(tmp_path / "first"), download(tmp_path / "another folder" / "é")
    for each in (project, other):
        each.stage("build", "digits-fp16", "digits-keras-fp16")
    files = [file.relative_to(other.root) for file in visible_files(other.root / "artifacts")]
    assert sum(file.suffix == ".engine" for file in files) == 2
    assert [file for file in files if (project.root / file).read_bytes() != (other.root / file).read_bytes()] == []


def test_make_repro_explains_a_fault_that_stops_dvcs_own_parser(tmp_path):
    project = download(tmp_path)
    project.params.write_text(project.params.read_text().replace("    model: digits\n    precision", "    precision"))
    log = make_repro(project, ok=False)
    assert "engines.digits-fp16.model: this key is missing" in log and "Traceback" not in log
