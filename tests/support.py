"""A project in a temporary folder, and small ONNX models for it."""

import io
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
from ruamel.yaml import YAML

from pipeline import backends
from pipeline.cli import init, main
from pipeline.files import hash_file, visible_files
from pipeline.runtime import Engine, Manifest, cuda, trt
from pipeline.stages import runner
from pipeline.workflow.host import Host

REPOSITORY = Path(__file__).parents[1]
DATA = Path(__file__).parent / "data"
HAS_GPU = cuda.find_gpu() is not None
DEVICE = 0 if HAS_GPU else "cpu"
GOOD = "passed" if HAS_GPU else "unverified"
BACKEND = backends.named(Host.without_project().backend("auto"))
RELEASE = trt.release(Host.without_project().version(BACKEND.module) or "0")
RTX = RELEASE if BACKEND.name == "rtx" else (99,)  # the limits of old RTX releases do not apply to full TensorRT
needs_tensorrt = pytest.mark.skipif(BACKEND.name == "rtx", reason="needs full TensorRT, and a GPU")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def graph(text, opset=17, **weights):
    """Parse ONNX's text form. Nodes are named like Reshape_0."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    return model


def dense(weight=None):
    weight = normal(8, 4) if weight is None else weight
    return graph("(float[batch, 8] x) => (float[batch, 4] y) { h = MatMul(x, w) y = Tanh(h) }", w=weight)


def assert_close(got, want, limit=5e-3):
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape
    assert np.linalg.norm(want) > 0
    assert np.linalg.norm(got.astype(float) - want) <= limit * np.linalg.norm(want)


def shell(*command, cwd, ok=True, **environment):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    assert (result.returncode == 0) == ok, result.stdout
    return result.stdout


def cli(*arguments):
    """Run `trt-pipeline` in this process, where the libraries are imported already. Return the exit code."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["trt-pipeline", *map(str, arguments)])
        main()
    return ended.value.code


def compile_plugin(library, name):
    shell("c++", "-shared", "-fPIC", f'-DNAME="{name}"', "-o", library, DATA / "plugin.cpp", cwd=library.parent)


def snapshot(project):
    files = (file for folder in ("artifacts", "stages", "reports") for file in visible_files(project.root / folder))
    return {file: hash_file(file) for file in files if "package.stale" not in file.parts}


def stages_run(log):
    return set(re.findall(r"^Running stage '(.+)':", log, re.MULTILINE))


class Project:
    def __init__(self, root):
        self.root = root
        self.params = root / "params.yaml"
        (root / "models").mkdir(parents=True, exist_ok=True)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            onnx.save(content, path)
        elif isinstance(content, dict):
            np.savez(path, **content)
        else:
            path.write_text(textwrap.dedent(content), encoding="utf-8")
        return path

    def configure(self, **settings):
        text = io.StringIO()
        YAML().dump(json.loads(json.dumps(settings)), text)
        self.params.write_text(text.getvalue(), encoding="utf-8")

    def single(self, framework, source, feed=None, engine=None, top=None, **model):
        """Set up the model `m` and its engine `e`. `top` has other top-level keys."""
        if isinstance(source, onnx.ModelProto):
            self.write("models/m.onnx", source)
            source = "models/m.onnx"
        if feed is not None:
            self.write("models/data.npz", feed)
            model["data"] = "models/data.npz"
        self.configure(
            models={"m": {"framework": framework, "source": source, **model}},
            engines={"e": {"model": "m", **(engine or {})}},
            **(top or {}),
        )

    def update(self, stage="report", *names):
        """Run the stages in this process, where the frameworks are imported already."""
        ran = runner.update(self.params, stage, names, run=runner.run_planned)
        return {f"{stage}@{name}" for stage, name in ran if name != "all"}

    @property
    def metrics(self):
        return json.loads((self.root / "reports/metrics.json").read_text(encoding="utf-8"))

    def prepare_elsewhere(self, monkeypatch):
        """TensorRT 8.6 needs Python 3.10, which has no ModelOpt. WORKSTATION_PYTHON then runs the early stages."""
        if python := os.environ.get("WORKSTATION_PYTHON"):
            shell(python, "-m", "pipeline.stages.precision", cwd=self.root, TRT_PIPELINE_FROZEN="")
            monkeypatch.setenv("TRT_PIPELINE_FROZEN", "1")

    def entry(self, name="e"):
        self.update()
        return self.metrics["engines"][name]

    def engine_folder(self, name="e"):
        return self.root / "artifacts/engines" / name

    def manifest(self, name="e"):
        return Manifest.load(self.engine_folder(name))

    def outputs(self, feed, name="e"):
        """Run the engine, or with no GPU the graph that it was built from."""
        assert HAS_GPU or "graph_on_cpu" in os.environ["PYTEST_CURRENT_TEST"], "mark this test `engine_or_graph`"
        with Engine.load(self.engine_folder(name), DEVICE) as engine:
            return engine(feed)

    def expect(self, feed, limit=5e-3, **wanted):
        """Build the engine, and compare it with outputs that the test worked out without the pipeline."""
        entry = self.entry()
        assert entry["status"] == GOOD, entry["reason"]
        outputs = self.outputs(feed)
        assert set(outputs) == set(wanted)
        for name, want in wanted.items():
            assert_close(outputs[name], want, limit)
        return entry

    def with_dvc(self):
        init.run(self.root, None)
        return self

    def dvc(self, *arguments, **options):
        return shell(sys.executable, "-m", "dvc", *arguments, cwd=self.root, **options)

    def repro(self, *arguments, **options):
        return self.dvc("repro", *arguments, **options)

    def git(self, *arguments):
        return shell("git", *arguments, cwd=self.root)

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message", "Record the engines")

    def record(self):
        """End as `dvc repro` would, without a process for each stage."""
        self.update("package")
        self.dvc("commit", "--force", "--quiet")

    def clone(self, name):
        self.git("clone", "--quiet", ".", self.root.with_name(name))
        return Project(self.root.with_name(name))

    def command(self, *arguments, **options):
        return shell(sys.executable, "-m", "pipeline", *arguments, cwd=self.root, **options)

    def stage(self, stage, *arguments, **options):
        command = [sys.executable, "-m", f"pipeline.stages.{stage}", "--params", "params.yaml", *arguments]
        return shell(*command, cwd=self.root, **options)


def fetch(folder, *packages):
    """Install packages, without their dependencies, into a folder."""
    shell(sys.executable, "-m", "uv", "--quiet", "pip", "install", "--no-deps", "--target", ".", *packages, cwd=folder)
