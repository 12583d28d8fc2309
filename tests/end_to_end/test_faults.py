"""After any fault, the next `dvc repro` ends right."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import GOOD, dense, normal, shell, snapshot

from pipeline.files import hash_file
from pipeline.workflow.declarations import STEPS

pytestmark = pytest.mark.slow
X = normal(4, 8)
# Runs first in every Python. It ends a process just before a draft of the named stage takes its place.
KILLER = """
import os, sys
def hook(event, arguments):
    if event == "os.rename" and os.environ["STAGE"] in " ".join(sys.orig_argv):
        if os.environ["BEFORE"] in str(arguments[1]):
            os.killpg(0, 9)
sys.addaudithook(hook)
"""


def start(project, *command, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", *command],
        cwd=project.root,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


@pytest.fixture
def pushed(project, tmp_path):
    """A project with one engine pushed, and then new weights."""
    project.single("onnx", dense(), {"x": X}, top={"package": {"allow_unverified": True}})
    project.with_dvc().dvc("remote", "add", "--default", "team", tmp_path / "remote")
    project.record()
    project.commit()
    project.dvc("push")
    first = project.manifest()
    project.write("models/m.onnx", dense(2 * normal(8, 4)))
    yield project
    project.repro()
    assert project.metrics["engines"]["e"]["status"] == GOOD and not project.metrics["stale"]
    np.testing.assert_allclose(project.outputs({"x": X})["y"], np.tanh(X @ (2 * normal(8, 4))), atol=2e-2)
    assert project.command("status") == "Everything is current.\n"
    clone = project.clone("clone")
    clone.dvc("pull")
    assert (
        hash_file(clone.engine_folder() / "model.engine")
        == first.hashes["engine"]
        != project.manifest().hashes["engine"]
    )


def kill_in(project, stage, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(KILLER)
    before = {"plan": "stages/export", "report": "summary.md"}.get(
        stage, f"artifacts/{stage.replace('build', 'engines')}"
    )
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    process = start(project, "dvc", "repro", PYTHONPATH=paths, STAGE=f"pipeline.stages.{stage}", BEFORE=before)
    log = process.communicate()[0]
    assert process.returncode == -signal.SIGKILL, log
    current = (project.root / "reports/metrics.json").exists() and not project.metrics["stale"]
    assert current == (stage in ("gate", "package")) and not (project.root / "artifacts/package").exists()


@pytest.mark.engine_or_graph
def test_kill_9_in_every_stage_in_turn(pushed, tmp_path):
    for stage in ("plan", *STEPS):
        if stage != "cases":  # new weights leave it as it is
            kill_in(pushed, stage, tmp_path)


@pytest.mark.engine_or_graph
def test_a_full_disk_and_crashes_inside_libraries(pushed, tmp_path):
    pushed.update("precision")
    before = snapshot(pushed)
    full = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); "
    script = full + "runpy.run_module('pipeline.stages.build', run_name='__main__')"
    log = shell(sys.executable, "-c", script, "--planned", "e", cwd=pushed.root, ok=False)
    assert "File too large" in log and "Traceback" not in log and snapshot(pushed) == before

    for stage, module, function in (("simplify", "onnxsim", "simplify"), ("build", "tensorrt_rtx", "OnnxParser")):
        crash = f"import ctypes, {module}; {module}.{function} = lambda *_, **__: ctypes.string_at(0)"
        (tmp_path / "sitecustomize.py").write_text(
            f"import sys\nif 'pipeline.stages.{stage}' in sys.orig_argv: {crash}"
        )
        paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        assert f"failed to reproduce '{stage}@" in pushed.repro(ok=False, PYTHONPATH=paths)
        assert pushed.metrics["stale"]


@pytest.mark.engine_or_graph
def test_two_runs_at_once(pushed):
    alone = [start(pushed, "pipeline.stages.simplify") for _ in range(2)]
    logs = sorted(process.communicate()[0] for process in alone)
    assert [process.returncode for process in alone] == [0, 0] and "".join(logs).count("Running save@m") == 1
    mixed = [start(pushed, *command) for command in (("dvc", "repro"), ("dvc", "repro"), ("pipeline.stages.package",))]
    assert not ["Traceback" for process in mixed if "Traceback" in process.communicate()[0]]
