"""One commit with engines for several kinds of GPU."""

import json
from contextlib import contextmanager

import pytest
from support import GOOD, HAS_GPU, dense, normal, stages_run

from pipeline.errors import PipelineError
from pipeline.project import params, targets
from pipeline.runtime import cuda
from pipeline.validation import verdict
from pipeline.workflow import host

OWN = cuda.find_gpu().name if HAS_GPU else "NVIDIA L4"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@contextmanager
def on(name):
    """Plan as a machine with this GPU does. Where there is none, validation stays on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU or name != OWN:
            patch.setattr(host.Host, "gpu", name and cuda.Gpu(name, "8.9"))
            reach = verdict.reach
            patch.setattr(verdict, "reach", lambda *given: reach(*given[:4], False, *given[5:]))
        yield


def configure(project, x=1, own=None, **top):
    project.write("models/m.onnx", dense())
    project.write("models/data.npz", {"x": x * normal(4, 8)})
    project.configure(
        models={"m": {"framework": "onnx", "source": "models/m.onnx", "data": "models/data.npz"}},
        engines={"a": {"model": "m", "target": "own", **(own or {})}, "b": {"model": "m", "target": "other"}},
        targets={"own": {"gpu": OWN}, "other": {"gpu": "a10"}},
        **{"package": {"allow_unverified": True}, **top},
    )


def statuses(project):
    return [entry["status"] for entry in project.metrics["engines"].values()]


def packaged(project):
    record = json.loads((project.root / "artifacts/package/package.json").read_text())
    return {name: model["engine"] for name, model in record["models"].items()}


@pytest.mark.engine_or_graph
def test_each_host_builds_its_own_engine_and_a_clone_keeps_both(project, tmp_path):
    configure(project)
    project.with_dvc().dvc("remote", "add", "--default", "team", tmp_path / "remote")
    with on(OWN):
        project.update("package")
    assert (statuses(project), packaged(project)) == ([GOOD, "skipped"], {"m-own": "a"})
    with on("NVIDIA A10"):
        assert {job.partition("@")[2] for job in project.update()} == {"b"}
        project.record()
    assert (statuses(project), packaged(project)) == ([GOOD, "unverified"], {"m-own": "a", "m-other": "b"})
    project.commit()
    project.dvc("push")

    clone = project.clone("clone")
    assert stages_run(clone.repro("--pull", **NO_GPU)) == {"plan"}
    assert clone.manifest("a") == project.manifest("a") and clone.git("status", "--short") == ""
    (clone.engine_folder("a") / "model.engine").unlink()
    with on(None), pytest.raises(PipelineError, match=rf"made on {OWN}.*`dvc repro --pull`"):
        clone.update()


@pytest.mark.parametrize(
    ("change", "left"),
    [({"own": {"validate": {"max_error": 0.1}}}, ["skipped", "unverified"]), ({"x": 2}, ["skipped", "skipped"])],
)
def test_another_host_skips_an_engine_whose_settings_or_inputs_changed(project, change, left):
    configure(project)
    for gpu in (OWN, "NVIDIA A10"):
        with on(gpu):
            project.update()
    configure(project, **change)
    with on(None):
        project.update()
    assert statuses(project) == left and not (project.engine_folder("a") / "model.engine").exists()


def test_an_engine_that_its_host_planned_and_never_finished_is_skipped(project):
    configure(project)
    with on(OWN):
        project.update("build", "a")
    with on(None):
        assert project.entry("a")["status"] == "skipped"


def test_the_gate_and_the_package_can_be_limited_to_one_target(project, monkeypatch):
    failing = {"validate": {"compare": "models/strict.py:compare"}}
    project.write("models/strict.py", "def compare(outputs, reference): return False")
    configure(project, own=failing)
    with on(OWN), pytest.raises(PipelineError, match="1 of 2 engines do not pass"):
        project.update("gate")
    with on("NVIDIA A10"):
        configure(project, own=failing, gate={"target": "other"})
        project.update("package")
        assert packaged(project) == {"m-other": "b"}
        configure(project, own=failing)
        monkeypatch.setenv("TRT_PIPELINE_TARGET", "other")
        project.update("package")
        assert packaged(project) == {"m": "b"}
        project.params.write_text(
            project.params.read_text().replace("framework: onnx", "framework: onnx\n    deploy: a")
        )
        project.update("package")
        assert (
            "no `deploy` engine for the target other" in (project.root / "artifacts/package/package.json").read_text()
        )
        monkeypatch.setenv("TRT_PIPELINE_TARGET", "othr")
        with pytest.raises(PipelineError, match="Did you mean 'other'"):
            project.update()


@pytest.mark.parametrize(("wanted", "fits"), [("NVIDIA L4", True), (" l4", True), ("L40", False), ("NVIDIA", False)])
def test_a_target_is_a_whole_name(wanted, fits):
    assert targets.is_here(wanted, cuda.Gpu("NVIDIA L4", "8.9")) == fits


@pytest.mark.parametrize(
    ("engine", "top", "message"),
    [
        ({"target": "l4"}, {}, r"engines.e.target: 'l4' is not under `targets`. Add it"),
        ({}, {"defaults": {"target": "l40"}, "targets": {"l4": {"gpu": "L4"}}}, r"defaults.target: .*mean 'l4'"),
        ({"target": "l4"}, {"targets": {"l4": {"gpus": "L4"}}}, r"targets.l4.gpus: unknown key. Did you mean 'gpu'"),
        ({"target": "../x"}, {"targets": {"../x": {"gpu": "L4"}}}, "unsafe as a path"),
        ({}, {"package": {"allow_unverifed": True}}, r"package.allow_unverifed: .*mean 'allow_unverified'"),
    ],
)
def test_wrong_settings_are_named(project, engine, top, message):
    project.single("onnx", dense(), engine=engine, top=top)
    with pytest.raises(PipelineError, match=rf"params.yaml:\d+: .*{message}"):
        params.load(project.params)


def test_a_users_own_targets_and_package_keys_are_left_alone(project):
    project.single("onnx", dense(), top={"targets": ["cat", "dog"], "package": {"name": "pets", "target": "dist/"}})
    assert params.load(project.params).targets == {}
