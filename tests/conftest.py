import json
import os
import secrets
import sys
from pathlib import Path

import onnx
import psutil
import pytest
from hypothesis import settings
from support import HAS_GPU, Project, cli, graph

from pipeline import console
from pipeline.runtime import Engine

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """Keep the tests out of the user's caches, and make `python` in DVC's commands this one."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("DVC_NO_ANALYTICS", "1")
        patch.setenv("DVC_SITE_CACHE_DIR", str(home / "dvc"))
        patch.setenv("TRT_PIPELINE_CACHE", str(home / "kernels"))
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or parallel tests each write one to ~/.ray, and clash
        for role in ("AUTHOR", "COMMITTER"):
            patch.setenv(f"GIT_{role}_NAME", "tests")
            patch.setenv(f"GIT_{role}_EMAIL", "tests@example.com")
        for name in ("TRT_PIPELINE_FROZEN", "TRT_PIPELINE_DEBUG"):
            patch.delenv(name, raising=False)
        yield


def pytest_generate_tests(metafunc):
    """Put in a test's name what it runs: with no GPU, the ONNX graph stands in for the engine."""
    if metafunc.definition.get_closest_marker("engine_or_graph"):
        metafunc.fixturenames.append("runs")
        metafunc.parametrize("runs", ["engine_on_gpu" if HAS_GPU else "graph_on_cpu"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def loadable(monkeypatch):
    """With no GPU, load every engine with `device="cpu"`, also for a command. Mark the test `engine_or_graph`."""
    if not HAS_GPU:
        load = Engine.load
        monkeypatch.setattr(Engine, "load", lambda path, device=0, **options: load(path, "cpu", **options))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run `trt-pipeline` in an empty folder. Return its output; with --json as data, and for a fault, its errors."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, code=0):
        capsys.readouterr()
        ended, (out, err) = cli(*arguments), capsys.readouterr()
        assert ended == code, out + err
        return json.loads(out) if "--json" in arguments else err if code else out + err

    return call


MEANS = "(float[batch, 3, h, w] image) => (float[batch, 3] file) { file = ReduceMean<axes=[2, 3], keepdims=0>(image) }"


@pytest.fixture(scope="module")
def means_engine(tmp_path_factory):
    """An engine's file. It gives the mean of each channel."""
    folder = tmp_path_factory.mktemp("engine")
    onnx.save(graph(MEANS), folder / "m.onnx")
    ends = ["--minShapes=image:1x3x4x4", "--optShapes=image:2x3x8x8", "--maxShapes=image:4x3x16x16"]
    assert cli("convert", folder / "m.onnx", "-o", folder / "m.trt", *ends) == 0
    return folder / "m.trt"


@pytest.fixture(autouse=True)
def as_a_command():
    """Most tests call a command's functions in this process, and read what it prints."""
    with console.showing():
        yield


@pytest.fixture(autouse=True)
def no_process_is_left():
    """A leaked file fails a test too, by the `ResourceWarning` that pyproject.toml makes an error."""
    before = set(psutil.Process().children())
    yield
    _, alive = psutil.wait_procs(set(psutil.Process().children()) - before, timeout=5)
    assert [line for process in alive if "resource_tracker" not in (line := " ".join(process.cmdline()))] == []
