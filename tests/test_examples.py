"""Build each example with its pretrained weights."""

import shutil

import pytest
from support import GOOD, REPOSITORY, Project, shell

pytestmark = pytest.mark.slow
EXAMPLES = sorted(path.parent.name for path in REPOSITORY.glob("examples/*/params.yaml"))


def copy(name, folder):
    ignored = shutil.ignore_patterns("artifacts", "stages", "reports", "dvc.lock", "cache", "tmp")
    project = Project(shutil.copytree(REPOSITORY / "examples" / name, folder / name, ignore=ignored))
    shell("git", "init", "-q", cwd=project.root)
    return project


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_builds_within_its_tolerances(name, tmp_path):
    project = copy(name, tmp_path)
    if name == "keras-application":
        # Keras fetches its weights from a bucket of its own, which test machines may not reach.
        project.params.write_text(project.params.read_text().replace("weights: imagenet", "weights: null"))
    project.repro()
    (entry,) = project.metrics["engines"].values()
    assert (entry["status"], entry["warnings"]) == (GOOD, [])
    assert entry["precision"] == "fp32" or entry["low_precision_nodes"] > 4 * len(entry["fp32_nodes"])
