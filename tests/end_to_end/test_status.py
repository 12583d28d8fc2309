"""`trt-pipeline status`, in real DVC repositories."""

import json

import pytest
from support import Project, dense, normal, snapshot, stages_run

from pipeline.cli import init, status
from pipeline.dependencies.libraries import Libraries

X = normal(4, 8)


def reasons(project, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        status.run(project.params, as_json=True)
    found = json.loads(capsys.readouterr().out)
    assert ended.value.code == (not found["current"]) == bool(found["jobs"])
    return {" ".join(filter(None, (job["stage"], job["name"]))): job["reasons"] for job in found["jobs"]}


def test_it_names_what_would_rerun_and_why_and_changes_nothing(project, capsys, monkeypatch):
    project.single("onnx", dense(), {"x": X})
    assert reasons(project.with_dvc(), capsys)["save m"] == ["it is new"]
    assert not any((project.root / folder).exists() for folder in ("artifacts", "stages", "reports"))
    project.update("package")
    assert reasons(project, capsys)["save m"] == ["dvc.lock does not record its output"]
    project.record()
    before = snapshot(project)
    assert project.command("status") == "Everything is current.\n"

    with monkeypatch.context() as patch:
        version = Libraries.version
        patch.setattr(Libraries, "version", lambda self, name: "9.9" if "rtx" in name else version(self, name))
        found, built_with = reasons(project, capsys), project.manifest().toolchain["tensorrt_rtx"]
    assert found["build e"] == [f"TensorRT-RTX {built_with} → 9.9"] and "export m" not in found

    project.single("onnx", dense(), {"x": X + 1})
    found = reasons(project, capsys)
    assert (found["save m"], found["simplify m"]) == (["models/data.npz changed"], ["after reference m and 1 more"])

    project.single("onnx", dense(), {"x": X}, {"build": {"optimization_level": 0}})
    log = project.command("status", ok=False)
    assert log.startswith("build e: build.optimization_level unset → 0\nvalidate e: after build e\n")
    assert snapshot(project) == before
    project.stage("plan")
    predicted = reasons(project, capsys)
    assert predicted["build e"] == ["build.optimization_level unset → 0"], "also once it is planned"
    assert stages_run(project.repro()) == {"plan", *(job.replace(" ", "@") for job in predicted)}
    assert reasons(project, capsys) == {}

    (project.engine_folder() / "model.engine").write_bytes(b"")
    assert reasons(project, capsys)["build e"] == ["its output was altered"]


def test_it_knows_that_a_training_stage_would_run_first(tmp_path, capsys):
    outer, project = Project(tmp_path), Project(tmp_path / "deploy")
    init.run(tmp_path, None)
    outer.write("dvc.yaml", "stages:\n  train: {cmd: python train.py, deps: [rate.txt], outs: [m.onnx]}\n")
    outer.write("rate.txt", "1")
    outer.write("m.onnx", dense())
    outer.dvc("commit", "--force")
    project.single("onnx", "../m.onnx")
    project.write("dvc.yaml", init.template("dvc.yaml").replace("deps: [models]", "deps: [models, ../m.onnx]"))
    project.record()
    assert reasons(project, capsys) == {}
    outer.write("rate.txt", "2")
    ((stage, (reason,)),) = reasons(project, capsys).items()
    assert stage.endswith("dvc.yaml:train") and reason.endswith("rate.txt modified")


def test_a_pipeline_with_no_package_stage_can_be_current(project, capsys):
    project.single("onnx", dense())
    project.with_dvc().write("dvc.yaml", init.template("dvc.yaml").partition("  package:")[0])
    project.update("gate")
    project.dvc("commit", "--force")
    assert reasons(project, capsys) == {}
