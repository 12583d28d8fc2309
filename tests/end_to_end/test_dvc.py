"""The real `dvc repro`, in temporary repositories."""

import sys

import numpy as np
import pytest
from ruamel.yaml import YAML
from support import GOOD, HAS_GPU, REPOSITORY, Project, assert_close, dense, normal, shell, snapshot, stages_run

from pipeline.cli import init
from pipeline.project.layout import Layout
from pipeline.workflow.declarations import STEPS

SCALED = """
import numpy as np, onnx
from {helper} import FACTOR
def build():
    text = '<ir_version: 10, opset_import: ["": 17]> g (float[batch, 8] x) => (float[batch, 8] y) {{ y = Mul(x, k) }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(FACTOR), "k"))
    return model
"""
X = normal(4, 8)
LAST = ("report", "gate", "package")


@pytest.mark.engine_or_graph
def test_only_what_changed_reruns_and_going_back_restores(project):
    project.write("models/a.py", SCALED.format(helper="helper"))
    project.write("models/helper.py", "FACTOR = 2")
    project.write("models/b.onnx", dense())
    models = {
        "a": {"framework": "onnx", "source": "models/a.py:build"},
        "b.v1": {"framework": "onnx", "source": "models/b.onnx"},
    }

    def configure(**options):
        project.configure(
            models=models, engines={"a1": {"model": "a"}, "b1": {"model": "b.v1", **options}, "b2": {"model": "b.v1"}}
        )

    configure()
    project.with_dvc().record()
    assert {entry["status"] for entry in project.metrics["engines"].values()} == {GOOD}
    first = snapshot(project)
    assert stages_run(project.repro()) == {"plan"}

    configure(dims={"batch": {"opt": 48, "max": 48}})
    ran = {f"{stage}@b1" for stage in ("cases", "precision", "build", "validate", "benchmark")}
    assert stages_run(project.repro()) == {"plan", *ran, *LAST}
    assert {"batch": 48} in project.metrics["engines"]["b1"]["shapes"]

    project.write("models/helper.py", "FACTOR = 3")
    ran = stages_run(project.repro()) - {"plan", *LAST}
    assert {name.partition("@")[2] for name in ran} == {"a", "a1"}
    assert_close(project.outputs({"x": X}, "a1")["y"], 3 * X)

    configure()
    project.write("models/helper.py", "FACTOR = 2")
    assert stages_run(project.repro()) <= {"plan", *LAST}
    assert snapshot(project) == first

    for wrong, message in (
        ({"precison": "fp16"}, "Did you mean 'precision'?"),
        ({"dims": {"bach": 2}}, "Did you mean 'batch'?"),
    ):
        configure(**wrong)
        log = project.repro(ok=False)
        assert message in log and "params.yaml:" in log and "Traceback" not in log
        assert snapshot(project) == first

    configure(validate={"compare": "models/strict.py:compare"})
    project.write("models/strict.py", "def compare(outputs, reference): return False")
    assert "1 of 3 engines do not pass" in project.repro(ok=False)
    assert project.metrics["engines"]["b1"]["status"] == "failed"
    assert stages_run(project.repro(ok=False)) == {"plan", "gate"}


TRAIN = """
import sys, numpy as np
np.save("weights.npy", np.float32(open("rate.txt").read()))
"""


@pytest.mark.engine_or_graph
def test_a_nested_pipeline_imports_the_repositorys_code_and_follows_its_training(tmp_path):
    outer = Project(tmp_path)
    shell("git", "init", "-q", cwd=tmp_path)
    shell(sys.executable, "-m", "dvc", "init", "-q", cwd=tmp_path)
    outer.write("dvc.yaml", "stages:\n  train: {cmd: python train.py, deps: [rate.txt], outs: [weights.npy]}\n")
    outer.write("train.py", TRAIN)
    outer.write("rate.txt", "2")
    outer.write("nets/__init__.py", "")
    outer.write("nets/scaled.py", SCALED.format(helper=".trained"))
    outer.write("nets/trained.py", "import numpy as np\nFACTOR = np.load('../weights.npy')")
    command = [sys.executable, "-m", "pipeline", "init"]
    assert "trt-pipeline init deploy" in shell(*command, ".", cwd=tmp_path, ok=False)
    shell(*command, "deploy", cwd=tmp_path)
    project = Project(tmp_path / "deploy")
    assert not (project.root / ".git").exists() and not (project.root / ".dvc").exists()
    project.single("onnx", "nets.scaled:build", deps=["../weights.npy"])

    line = "deps: [models, ../weights.npy]"
    assert line in project.repro(ok=False)
    project.write("dvc.yaml", init.template("dvc.yaml").replace("deps: [models]", line))
    project.repro("build")
    assert_close(project.outputs({"x": X})["y"], 2 * X)
    outer.write("rate.txt", "5")
    project.repro("build")
    assert_close(project.outputs({"x": X})["y"], 5 * X)


@pytest.mark.engine_or_graph
def test_every_stage_runs_by_itself_and_leaves_dvc_alone(project):
    project.single("onnx", dense(), {"x": X})
    project.update()
    assert "Planned 12 jobs" in project.stage("plan")
    for name in STEPS:
        expected = {
            "report": "Error / tolerance",
            "gate": f"Gate: 1 {GOOD}",
            "package": "Packaged e" if HAS_GPU else "Left out m",
        }.get(name, "is up to date")
        assert expected in project.stage(name)
    assert not (project.root / "dvc.lock").exists()


def test_a_stage_takes_names_and_runs_only_what_they_need(project):
    project.write("models/m.onnx", dense())
    models = {name: {"framework": "onnx", "source": "models/m.onnx"} for name in "mn"}
    project.configure(models=models, engines={"first": {"model": "m"}, "second": {"model": "n"}})
    ran = {"save@m", "reference@m", "export@m", "simplify@m", "cases@first", "precision@first", "build@first"}
    assert project.update("build", "first") == ran
    assert project.stage("build", "first") == "build@first is up to date.\n"
    assert "Did you mean 'second'?" in project.stage("build", "secnd", ok=False)


def test_verbose_shows_tensorrts_log_from_the_stages_that_are_run(project):
    project.single("onnx", dense(), {"x": X}, {"backend": "rtx"})
    project.update("precision")
    assert "[TensorRT-RTX] [VERBOSE]" in project.stage("build", "--verbose")


@pytest.mark.engine_or_graph
def test_a_crash_in_a_stage_keeps_the_earlier_output(project):
    project.write("models/a.py", SCALED.format(helper="helper"))
    project.write("models/helper.py", "FACTOR = 2")
    project.single("onnx", "models/a.py:build")
    project.update()
    project.write("models/helper.py", "import os; os.kill(os.getpid(), 9)")
    assert "SIGKILL" in project.stage("build", ok=False)
    assert project.metrics["stale"] is True
    project.write("models/helper.py", "FACTOR = 2")
    assert project.update() == set()
    assert np.allclose(project.outputs({"x": X})["y"], 2 * X)


def before(stage):
    return {earlier for read in STEPS[stage].reads for earlier in (read, *before(read))}


def test_every_dvc_yaml_says_what_the_stage_table_does():
    text = init.template("dvc.yaml")
    for path in (REPOSITORY / "dvc.yaml", *REPOSITORY.glob("examples/*/dvc.yaml")):
        assert path.read_text() == text
    stages = YAML(typ="safe").load(text)["stages"]
    assert list(stages) == ["plan", *STEPS]
    layout = Layout(REPOSITORY)
    for name, stage in STEPS.items():
        if stage.per != "project":
            nearest = [read for read in stage.reads if not any(read in before(other) for other in stage.reads)]
            names = {read: "${key}" if STEPS[read].per == stage.per else "${item.model}" for read in nearest}
            deps = [layout.key(name, "${key}"), *(layout.output(*job) for job in names.items())]
            assert [REPOSITORY / dep for dep in stages[name]["do"]["deps"]] == deps
            assert [REPOSITORY / out for out in stages[name]["do"]["outs"]] == [layout.output(name, "${key}")]


def test_a_large_project_plans_in_a_file_of_its_own_with_the_same_guards(project):
    project.command("init", ".", "--large")
    project.write("m.onnx", dense())
    project.single("onnx", "m.onnx")
    project.dvc("add", "m.onnx")
    refusal = project.repro(ok=False)
    assert "plan/dvc.yaml:7" in refusal and "deps: [models, m.onnx]" in refusal
    file = project.root / "plan/dvc.yaml"
    file.write_text(file.read_text().replace("[models]", "[models, m.onnx]"))
    project.update("package")
    project.dvc("commit", "--force", "--quiet")
    before = (project.root / "dvc.lock").stat().st_mtime_ns
    assert stages_run(project.repro()) == {"plan/dvc.yaml:plan"}
    assert (project.root / "dvc.lock").stat().st_mtime_ns == before
    project.write("m.onnx", dense(normal(8, 4, seed=1)))
    assert "save m: m.onnx changed" in project.command("status", ok=False)
