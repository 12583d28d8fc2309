import json
import os
import secrets
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from support import HAS_GPU, Project, cli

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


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
