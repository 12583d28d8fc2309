"""The flow of docs/team.md, and DVC's own commands on our reports."""

import json
import re
import socket
import sys

import pytest
from ruamel.yaml import YAML
from support import GOOD, HAS_GPU, REPOSITORY, dense, normal, shell, stages_run

pytestmark = pytest.mark.slow
X = normal(4, 8)


@pytest.fixture(params=["folder", "s3"])
def remote(request, tmp_path, monkeypatch):
    """Return the remote's address, and its other settings."""
    if request.param == "folder":
        yield tmp_path / "remote", {}
        return
    import botocore.session
    from moto.server import ThreadedMotoServer

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"AWS_{name}", "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (server := ThreadedMotoServer("127.0.0.1", port, verbose=False)).start()
    address = f"http://127.0.0.1:{port}"
    botocore.session.get_session().create_client("s3", "us-east-1", endpoint_url=address).create_bucket(Bucket="team")
    yield "s3://team/engines", {"endpointurl": address}
    server.stop()


def guide(heading):
    """Return the commands under a heading of the guide."""
    text = (REPOSITORY / "docs/team.md").read_text(encoding="utf-8")
    return re.search(rf"(?s)## {heading}\n.*?```sh\n(.*?)```", text)[1]


@pytest.mark.engine_or_graph
def test_build_with_no_gpu_validate_on_one_and_fetch_at_a_tag(project, remote, tmp_path):
    project.single("onnx", dense(), {"x": X}, {"backend": "rtx"})
    project.params.write_text(project.params.read_text().replace("  e:", "  digits-fp16:"))
    project.with_dvc().dvc("remote", "add", "--default", "team", remote[0])
    for setting in remote[1].items():
        project.dvc("remote", "modify", "team", *setting)
    shell("sh", "-ec", guide("1. Build with no GPU"), cwd=project.root, CUDA_VISIBLE_DEVICES="")
    assert project.metrics["engines"]["digits-fp16"]["status"] == "unverified"

    host = project.clone("host")
    ran = stages_run(shell("sh", "-ec", guide("2. Validate on a GPU"), cwd=host.root))
    assert {stage.partition("@")[0] for stage in ran} <= {"plan", "validate", "benchmark", "report", "gate", "package"}
    assert host.metrics["engines"]["digits-fp16"]["status"] == GOOD

    (server := tmp_path / "server").mkdir()
    shell("sh", "-ec", guide("3. Fetch one engine"), cwd=server, REPOSITORY=str(host.root))
    assert (server / "engine/model.engine").read_bytes() == (
        project.engine_folder("digits-fp16") / "model.engine"
    ).read_bytes()
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", "site"]
    shell(*install, "--no-deps", "--no-build-isolation", REPOSITORY, cwd=server)
    rtx = host.manifest("digits-fp16").toolchain["tensorrt_rtx"]
    shell(*install, "numpy", "cuda-bindings", f"tensorrt-rtx=={rtx}", cwd=server)
    script = (
        "import numpy; from pipeline.runtime import Engine; "
        "print(Engine.load('engine')({'x': numpy.ones((1, 8), 'float32')})['y'].shape)"
    )
    log = shell(sys.executable, "-S", "-c", script, cwd=server, ok=HAS_GPU, PYTHONPATH="site")
    assert ("(1, 4)" if HAS_GPU else "needs an NVIDIA GPU to run") in log


def test_the_workflow_to_copy_runs_the_guides_commands():
    workflow = YAML(typ="safe").load(REPOSITORY / "docs/engines.yml")
    jobs = workflow["jobs"]
    assert "pull_request" in workflow["on"] and "trt-pipeline diff" in jobs["review"]["steps"][-1]["run"]
    for job, heading in (("build", "1. Build with no GPU"), ("validate", "2. Validate on a GPU")):
        steps = "\n".join(step.get("run", "") for step in jobs[job]["steps"]).splitlines()
        assert {line for line in guide(heading).splitlines() if "dvc " in line} <= set(steps)


@pytest.mark.engine_or_graph
def test_diffs_plots_and_a_sweep_that_holds_a_failing_engine(project):
    project.single("onnx", dense(), {"x": X}, {"precision": "fp16", "repair": False, "validate": {"max_error": 0.02}})
    project.with_dvc().record()
    project.commit()
    project.dvc("exp", "run", "--queue", "report", "-S", "engines.e.validate.max_error=0.01,0.000001")
    project.dvc("exp", "run", "--run-all")
    experiments = json.loads(project.dvc("exp", "show", "--json"))[1]["experiments"]
    entries = [e["revs"][0]["data"]["metrics"]["reports/metrics.json"]["data"]["engines"]["e"] for e in experiments]
    assert {entry["max_error"]: entry["status"] for entry in entries} == {0.01: GOOD, 1e-6: "failed"}

    project.single("onnx", dense(), {"x": X}, {"precision": "fp32", "repair": False, "validate": {"max_error": 0.02}})
    project.record()
    assert re.search(r"engines.e.precision +fp16 +fp32", project.dvc("params", "diff"))
    assert re.search(r"engines.e.error +0.000", project.dvc("metrics", "diff"))
    for command in ("show", "diff"):
        assert "WARNING" not in project.dvc("plots", command)
        drawn = (project.root / "dvc_plots/index.html").read_text(encoding="utf-8")
        assert '"p50_ms"' in drawn and f'"error": {project.metrics["engines"]["e"]["error"]}' in drawn
