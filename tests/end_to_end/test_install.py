"""The plain install and the server's, each in a new environment. `make test-installs` runs these."""

import sys

import numpy as np
import onnx
import pytest
from support import GOOD, HAS_GPU, REPOSITORY, dense, normal, shell

import pipeline

pytestmark = [pytest.mark.slow, pytest.mark.engine_or_graph]


def environment(folder, *installs):
    uv = [sys.executable, "-m", "uv", "--quiet"]
    shell(*uv, "venv", "--python", sys.executable, folder, cwd=REPOSITORY)
    for arguments in installs:
        shell(*uv, "pip", "install", "--python", folder, *arguments, cwd=REPOSITORY)
    return folder / "bin/python"


def test_the_plain_install_is_light_and_converts_an_onnx_model(tmp_path):
    python = environment(tmp_path / "plain", ["."])
    (packages,) = tmp_path.glob("plain/lib/*/site-packages")
    assert not list(packages.glob("torch*"))
    assert sum(file.lstat().st_size for file in packages.rglob("*")) < 800e6
    onnx.save(dense(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", normal(8, 8))
    script = "import sys, pipeline; print(pipeline.optimize('m.onnx', 'x.npy', precision=sys.argv[1]).status)"
    assert shell(python, "-c", script, "fp16", cwd=tmp_path).split() == [GOOD]
    assert "[quantize]" in shell(python, "-c", script, "int8", cwd=tmp_path, ok=False)


def test_the_servers_install_loads_an_engine(tmp_path):
    result = pipeline.optimize(dense(), normal(8, 8), output_dir=tmp_path / "net")
    runtime = f"tensorrt-rtx=={result.verdict.toolchain['tensorrt_rtx']}"
    python = environment(tmp_path / "server", ["numpy", "cuda-bindings", runtime], ["--no-deps", "."])
    script = """
import numpy as np
from pipeline.runtime import Engine, Manifest
print(Manifest.load("net").name, flush=True)
print(Engine.load("net")({"x": np.ones((2, 8), "float32")})["y"].shape)"""
    lines = shell(python, "-c", script, cwd=tmp_path, ok=HAS_GPU).splitlines()
    assert "net" in lines and ("(2, 4)" if HAS_GPU else "needs an NVIDIA GPU") in lines[-1]
    assert not list(tmp_path.glob("server/lib/*/site-packages/onnx*"))
