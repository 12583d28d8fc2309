import os
import shutil
import sys

import numpy as np
import pytest
import torch
from support import GOOD, REPOSITORY, Project, dense, graph, normal, shell

from pipeline.cli import entries, init
from pipeline.errors import PipelineError
from pipeline.project import params


def install(source, target):
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", target]
    shell(sys.executable, "-m", "pip", "install", *options, source, cwd=target.parent)
    return {"PYTHONPATH": os.pathsep.join([str(target), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)}


@pytest.mark.slow
@pytest.mark.engine_or_graph
def test_installed_from_a_wheel_or_a_git_url_init_and_dvc_repro_work(tmp_path):
    pytest.importorskip("hatchling")
    source = tmp_path / "source"
    shutil.copytree(REPOSITORY / "pipeline", source / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        shell("git", *command, cwd=source)
    shell(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=source)
    installs = {"wheel": next((tmp_path / "dist").glob("*.whl")), "git": f"git+{source.as_uri()}"}
    for name, requirement in installs.items():
        environment = install(requirement, tmp_path / name)
        where = shell(sys.executable, "-c", "import pipeline; print(pipeline.__file__)", cwd=tmp_path, **environment)
        assert where.startswith(str(tmp_path / name))
        shell(tmp_path / name / "bin/trt-pipeline", "init", "new/project", cwd=tmp_path, **environment)
        project = Project(tmp_path / "new/project")
        project.repro(**environment)  # the second install finds the first one's work current
        assert [entry["status"] for entry in project.metrics["engines"].values()] == [GOOD, GOOD]


def test_init_overwrites_nothing(tmp_path):
    init.run(tmp_path, None)
    files = [tmp_path / name for name in ("params.yaml", "dvc.yaml", "models/example.py", ".gitignore")]
    for file in files:
        file.write_text(file.read_text() + "# mine\n")
    init.run(tmp_path, None)
    assert all(file.read_text().endswith("# mine\n") for file in files)
    assert (tmp_path / ".git").is_dir() and (tmp_path / ".dvc").is_dir()
    with pytest.raises(PipelineError, match=r"(?s)never overwritten.*framework: onnx"):
        init.run(tmp_path, Project(tmp_path).write("m.onnx", dense()))


@pytest.mark.engine_or_graph
def test_init_from_an_onnx_file_keeps_odd_names_as_text(project):
    model = graph("(int64[batch_size, sequence] x) => (int64[batch_size, sequence] y) { y = Neg(x) }")
    odd = 'ids: {a} #"\n'
    model.graph.input[0].name = model.graph.node[0].input[0] = odd
    init.run(project.root / "deploy", project.write("Mon modèle, v2.onnx", model))
    nested = Project(project.root / "deploy")
    assert nested.entry("Mon-modele-v2-fp32")["status"] == GOOD
    tensor = nested.manifest("Mon-modele-v2-fp32").inputs[0]
    assert (tensor.name, tensor.shape) == (odd, ("batch", "sequence"))
    assert 'deps: [models, "../Mon modèle, v2.onnx"]' in (nested.root / "dvc.yaml").read_text(encoding="utf-8")


@pytest.mark.engine_or_graph
def test_init_from_a_keras_file(project):
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((8,), name="x"), keras.layers.Dense(3, name="y")])
    model.save(project.root / "models/net.keras")
    init.run(project.root, project.root / "models/net.keras")
    project.update("build", "net-fp32")
    assert np.allclose(project.outputs({"x": normal(2, 8)}, "net-fp32")["y"], model(normal(2, 8)), atol=1e-2)


def test_init_from_a_checkpoint_leaves_a_function_to_fill_in(project):
    torch.save(torch.nn.Linear(2, 2).state_dict(), project.root / "best.pt")
    init.run(project.root, project.root / "best.pt")
    model = params.load(project.params).models["best"]
    assert (model.source, model.weights) == ("models/best_model.py:build", "best.pt")
    with pytest.raises(PipelineError, match="return your model here"):
        project.update()


@pytest.mark.parametrize(
    ("declared", "written"),
    [
        ("float[T, batch_size] a, float[T, batch_size] b", [("T", "batch"), ("T", "batch")]),
        ("float[n, 8] a, float[m, 8] b", [("n", 8), ("m", 8)]),
        ("float[?, ?] a, float[N, ?] b", [("batch", "axis1_a"), ("batch", "axis1_b")]),
    ],
)
def test_init_keeps_different_axes_apart(project, declared, written):
    model = project.write("m.onnx", graph(f"({declared}) => (float[?, ?] y) {{ y = Neg(a) }}"))
    project.write("params.yaml", entries.describe(model, project.root).text)
    assert [given.shape for given in params.load(project.params).models["m"].inputs.values()] == written


@pytest.mark.filterwarnings("ignore")
def test_init_takes_torchscript_by_its_content_and_refuses_a_pickled_module_at_once(tmp_path):
    torch.jit.save(torch.jit.script(torch.nn.Linear(8, 4)), tmp_path / "net.model")
    assert "framework: torch\n    source: net.model" in entries.describe(tmp_path / "net.model", tmp_path).text
    torch.save(torch.nn.Linear(8, 4), tmp_path / "whole.pt")
    with pytest.raises(PipelineError, match=r"weights_only=False\)\n  torch.save\(model.state_dict"):
        init.run(tmp_path / "project", tmp_path / "whole.pt")
    assert not (tmp_path / "project").exists()


def test_a_link_stays_a_link_and_a_dollar_sign_stays_text(project, run):
    target = project.write("releases/v1.onnx", dense())
    (link := project.root / "latest${x}.onnx").symlink_to(target)
    (shortcut := project.root.with_name("shortcut")).symlink_to(project.root)
    run("init", project.root, "--from", shortcut / link.name)
    assert 'source: "latest${x}.onnx"' in project.params.read_text()
    project.repro("plan")
    link.unlink()
    link.symlink_to(project.write("releases/v2.onnx", dense(-normal(8, 4))))
    assert "latest${x}.onnx changed" in project.command("status", ok=False)
