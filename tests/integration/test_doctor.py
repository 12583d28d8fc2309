"""`doctor`. Set-ups that cannot be had here are given to its rules as facts."""

import json
import os
import sys

import pytest
from support import GOOD, HAS_GPU, shell

from pipeline.doctor import checkup


def doctor(folder, *arguments, ok=True, **environment):
    text = shell(sys.executable, "-P", "-m", "pipeline", "doctor", *arguments, cwd=folder, ok=ok, **environment)
    return json.loads(text[text.index("{") :]) if "--json" in arguments else text


@pytest.mark.engine_or_graph
def test_libraries_that_crash_or_miss_a_file_are_reported_and_an_engine_is_still_tried(tmp_path):
    broken = {
        "tensorflow": "import ctypes; ctypes.string_at(0)",
        "tensorrt": "import ctypes; ctypes.CDLL('libnvinfer.so.10')",
        "transformers": "import os; os._exit(3)",
    }
    (site := tmp_path / "site").mkdir()
    for name, code in broken.items():
        (site / f"{name}.py").write_text(code)
    (record := site / "old-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: old\nVersion: 1.0\n")
    (record / "WHEEL").write_text("Tag: cp38-cp38-linux_x86_64\n")
    (tmp_path / "net.uff").touch()
    (tmp_path / "pipeline.py").write_text("raise SystemExit('a script of the user')")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    found = doctor(tmp_path, "--json", ok=False, PYTHONPATH=path, PATH=str(site))
    fixes = {problem["what"]: problem["fix"] for problem in found["problems"]}
    for what, fix in {
        "TensorFlow cannot be imported: it ends the process with SIGSEGV": "--no-cache-dir tensorflow",
        "TensorRT cannot be imported: OSError: libnvinfer.so.10": "tensorrt-cu13",
        "Transformers cannot be imported: it ends the process with code 0x3": "transformers",
        "old is a wheel for Python 3.8": "old==1.0",
        "DVC runs the `python` on PATH, which is missing": sys.prefix,
        "net.uff cannot be read": "--from frozen.pb",
    }.items():
        assert any(key.startswith(what) and fix in text for key, text in fixes.items()), fixes
    rtx = found["backends"]["rtx"]
    assert (rtx["builds"], rtx["runs"], rtx["trials"][checkup.TINY]["status"]) == (True, HAS_GPU, GOOD)
    assert rtx["precisions"]["fp32"] is None and "TensorFlow" in rtx["paths"]["tf-trt"]
    assert found["libraries"]["PyTorch"]["version"] and not found["ok"]


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="what a GPU passes depends on the card")
def test_a_sound_machine_needs_no_mending_with_every_precision_and_option(tmp_path):
    text = doctor(tmp_path, "--full")
    assert "Nothing needs fixing." in text and "builds engines, and runs none here" in text
    rows = {" ".join(line.split()[:3]) for line in text.splitlines()}
    assert {"fp16 convolutions unverified", "int8 matmuls unverified", "build.profiles unverified error"} <= rows
    assert "build.dla unsupported TensorRT-RTX" in rows
