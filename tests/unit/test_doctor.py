"""`doctor`. Set-ups that cannot be had here are given to its rules as facts."""

from dataclasses import replace

import pytest

from pipeline.config.build import Build
from pipeline.doctor import checkup, facts, rules
from pipeline.doctor.facts import Library, MachineFacts

RTX = {"TensorRT-RTX": Library("tensorrt-rtx", "engines", True, "1.7.1")}
SOUND = MachineFacts(
    python="3.12.1",
    platform="linux-x86_64",
    prefix="/env",
    prefix_on_path="/env",
    driver={"cuda": "13.0", "gpus": [{"name": "NVIDIA L4", "compute_capability": "8.9"}]},
    libraries=RTX,
    packages={"tensorrt-rtx": "1.7.1", "tensorrt-rtx-cu13": "1.7.1", "cuda-bindings": "13.1"},
)


def test_every_build_option_has_a_trial():
    assert checkup.OPTIONS.keys() == Build.model_fields.keys()


def broken(error, **changes):
    return {"libraries": {**RTX, "PyTorch": Library("torch", "models", True, error=error)}, **changes}


def gpu(capability):
    return {"cuda": "13.0", "gpus": [{"name": "an old card", "compute_capability": capability}]}


@pytest.mark.parametrize(
    ("changes", "severity", "what", "fix"),
    [
        ({"driver": {}}, "note", "no NVIDIA driver", "--gpus all"),
        ({"driver": {"cuda": "12.4"}}, "error", "driver is too old", "nvidia-driver-580"),
        ({"driver": {"cuda": "12.4"}}, "error", "need CUDA 13", 'reinstall tensorrt-rtx-cu12 "cuda-bindings==12.*"'),
        ({"driver": {"cuda": "13.0", "error": "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}}, "error", "MISMATCH", "Restart"),
        ({"driver": gpu("7.0")}, "error", "does not support an old card", "tensorrt-cu12==10.4.*"),
        ({"driver": gpu("6.1")}, "error", "does not support an old card", "tensorrt==8.6.*"),
        ({"driver": gpu("5.2")}, "error", "does not support an old card", "newer GPU"),
        (
            {"packages": {"nvidia-cudnn-cu12": "9", "nvidia-cudnn-cu13": "9"}},
            "error",
            "cu12 is mixed with cu13",
            "nvidia-cudnn-cu12 nvidia-cudnn-cu13 && python -m pip install --force-reinstall nvidia-cudnn-cu13",
        ),
        ({"packages": {**SOUND.packages, "cupy-cuda12x": "13"}}, "warning", "cupy-cuda12x is for CUDA 12", "cuda13x"),
        (broken("libcublas.so.12: cannot open shared object file"), "error", "libcublas", "nvidia-cublas-cu12"),
        (broken("libcudnn.so.8: cannot open shared object file"), "error", "libcudnn", "nvidia-cudnn-cu13==8.*"),
        (broken("Could not locate zlibwapi.dll"), "error", "zlibwapi", "zlib-wapi"),
        (broken("Could not find: nvinfer_10.dll"), "error", "nvinfer", "tensorrt-cu13"),
        (broken("libnvinfer.so.10", jetson=True), "error", "nvinfer", "apt install --reinstall tensorrt"),
        ({"libraries": {"TensorRT": Library("tensorrt", "x", True, "8.5.3")}}, "error", "8.5.3 is too old", "convert"),
        ({"libraries": {}}, "error", "No TensorRT", "install tensorrt-rtx"),
        ({"libraries": {**RTX, "PyCUDA": Library("pycuda", "arrays")}}, "note", "cuda.h", "CUDA_ROOT"),
        ({"prefix_on_path": "/usr"}, "warning", "is that of /usr", 'PATH="/env/bin:$PATH"'),
        ({"prefix_on_path": "/usr", "platform": "win32-amd64"}, "warning", "on PATH", "Scripts\\activate"),
    ],
)
def test_each_problem_comes_alone_with_its_fix(changes, severity, what, fix):
    assert not rules.find(SOUND, [])
    (problem,) = rules.find(replace(SOUND, **changes), [])
    assert problem.severity == severity and what in problem.what and fix in problem.fix


@pytest.mark.parametrize(
    ("tags", "other"),
    [
        (["py3-none"], None),
        (["cp38-abi3"], None),
        (["cp399-abi3"], "3.99"),
        (["cp38-cp38", "py3-none"], None),
        ([], None),
    ],
)
def test_only_a_wheel_that_cannot_load_here_is_foreign(tags, other):
    assert facts._other_python("".join(f"Tag: {tag}-any\n" for tag in tags)) == other
