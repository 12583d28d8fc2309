"""The package in a real Triton server: the one in NVIDIA's PyTriton wheel, which has the Python backend alone."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
from support import REPOSITORY, assert_close, graph, normal, shell

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
W = normal(8, 4)


def installed(folder):
    if spec := importlib.util.find_spec("pytriton"):
        return Path(spec.origin).parents[1]
    shell(sys.executable, "-m", "pip", "install", "--no-deps", "--target", ".", "nvidia-pytriton==0.7.0", cwd=folder)
    return folder


@contextmanager
def serving(repository, folder):
    root = installed(folder)
    server = root / "pytriton/tritonserver"
    backend = shutil.copytree(server / "backends/python", folder / "backends/python")
    shutil.copy(server / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub", backend)
    # Triton's Python ignores PYTHONPATH, and takes the environment that is first on PATH.
    venv.create(folder / "venv", symlinks=True)
    (next(folder.glob("venv/lib/*/site-packages")) / "paths.pth").write_text("\n".join([str(REPOSITORY), *sys.path]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path, body=None):
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("POST" if body else "GET", f"/v2/{path}", body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")

    libraries = [root / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR"), os.getenv("LD_LIBRARY_PATH", "")]
    options = {"model-repository": repository, "backend-directory": backend.parent, "http-address": "127.0.0.1"}
    options |= {"http-port": port, "allow-grpc": "false", "allow-metrics": "false"}
    process = subprocess.Popen(
        [server / "bin/tritonserver", *(f"--{name}={value}" for name, value in options.items())],
        env={
            **os.environ,
            "PATH": os.pathsep.join([str(folder / "venv/bin"), os.environ["PATH"]]),
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        },
    )
    try:
        for _ in range(600):
            assert process.poll() is None, "Triton did not start"
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield ask
    finally:
        process.terminate()
        process.wait(60)


def request(**arrays):
    inputs = ({"name": k, "shape": a.shape, "datatype": "FP32", "data": a.ravel().tolist()} for k, a in arrays.items())
    return {"inputs": list(inputs)}


def results(answer):
    assert answer[0] == 200, answer
    return {output["name"]: np.reshape(output["data"], output["shape"]) for output in answer[1]["outputs"]}


def test_triton_serves_joined_requests_scalars_and_errors(project, tmp_path):
    rows = """(float[batch, 8] x) => (float[batch, 4] y, float[batch] top) {
        y = MatMul(x, w) top = ReduceMax<axes=[1], keepdims=0>(y) }"""
    scaled = """(float[batch, 8] x, float k) => (float[batch, 8] y, bool[batch, 8] b) {
        y = Mul(x, k) b = Less(x, k) }"""
    models = {}
    for name, model in (("rows", graph(rows, w=W)), ("scaled", graph(scaled))):
        project.write(f"models/{name}.onnx", model)
        models[name] = {"framework": "onnx", "source": f"models/{name}.onnx", "dims": {"batch": {"opt": 4, "max": 16}}}
    project.configure(models=models, engines={name: {"model": name, "backend": "rtx"} for name in models})
    project.update("package")
    feeds = [normal(1 + number % 3, 8, seed=number) for number in range(200)]
    with serving(project.root / "artifacts/package", tmp_path) as ask, ThreadPoolExecutor(16) as pool:
        for x, answer in zip(feeds, pool.map(lambda x: ask("models/rows/infer", request(x=x)), feeds), strict=True):
            assert_close(results(answer)["y"], x @ W)
            assert_close(results(answer)["top"], results(answer)["y"].max(1, keepdims=True))
        assert ask("models/rows/stats")[1]["model_stats"][0]["execution_count"] < len(feeds), "some were joined"
        found = results(ask("models/scaled/infer", request(x=feeds[1], k=np.float32([0.5]))))
        assert_close(found["y"], feeds[1] / 2)
        assert found["b"].tolist() == (feeds[1] < 0.5).tolist()
        status, answer = ask("models/scaled/infer", request(x=normal(17, 8), k=np.float32([3])))
        assert status != 200 and "batch 1 to 16" in answer["error"]
