"""Whatever the user's code reads must rerun its model when it changes, with no `deps`."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import dense, normal, stages_run

from integration.test_plan import with_source


def traced(project, stage="save", name="m"):
    return json.loads((project.root / f"stages/{stage}/{name}.json").read_text()).get("traced", {})


def reruns_once_after(project, change):
    project.update("save")
    assert project.update("save") == set()
    change()
    assert project.update("save") == {"save@m"}
    assert project.update("save") == set()


@pytest.mark.parametrize(
    ("line", "path", "deps"),
    [
        ("open('vocab.txt').close()", "vocab.txt", []),
        ("__import__('hid' + 'den')", "models/hidden.py", []),
        ("import runpy; runpy.run_path('scripts/' + 'a.py')", "scripts/a.py", []),
        ("open('run/.hydra/config.yaml').close()", "run/.hydra/config.yaml", ["run"]),
        ("from omegaconf import OmegaConf; OmegaConf.load('../else/c.yaml')", "../else/c.yaml", []),
        ("import os; open(os.path.abspath('../else/best.pth')).close()", "../else/best.pth", []),
        ("open('$odd').close()", "$odd", []),
        ("open('artifacts/train/' + 'c.yaml').close()", "artifacts/train/c.yaml", []),
        ("import numpy; numpy.memmap('w' + '.dat')", "w.dat", []),
        (
            "import concurrent.futures as f, pathlib\n"
            "f.ThreadPoolExecutor().submit(pathlib.Path('../else/w.txt').read_text).result()",
            "../else/w.txt",
            [],
        ),
    ],
)
def test_a_file_that_the_code_reads(project, line, path, deps):
    project.write(path, "a: 1")
    with_source(project, line, deps=deps)
    reruns_once_after(project, lambda: project.write(path, "a: 2"))
    assert len(traced(project).keys() - {"models/m.onnx"}) == 1


@pytest.mark.parametrize(
    "line",
    [
        "import os; os.path.exists('tuned.json')",
        "import contextlib\nwith contextlib.suppress(OSError): open('tuned.json').close()",
    ],
)
def test_a_file_that_is_read_only_where_it_exists(project, line):
    with_source(project, line)
    reruns_once_after(project, lambda: project.write("tuned.json", ""))
    reruns_once_after(project, (project.root / "tuned.json").unlink)


@pytest.mark.parametrize(
    "line",
    [
        "import os; os.listdir('classes')",
        "import os; list(os.walk(b'classes'))",
        "import glob; glob.glob('classes/*/*')",
        "import pathlib; list(pathlib.Path('classes').rglob('*'))",
        "from sklearn.datasets import load_files; load_files('classes', load_content=False)",
    ],
)
def test_a_folder_that_the_code_lists(project, line):
    project.write("classes/cat/1.txt", "")
    with_source(project, line)
    reruns_once_after(project, lambda: project.write("classes/dog/1.txt", ""))


def write_hdf5(arrays, path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(
    ("line", "write"),
    [
        ("from safetensors.numpy import load_file; load_file('w' + '.dat')", safetensors.numpy.save_file),
        (
            "from safetensors import safe_open; safe_open(filename='w' + '.dat', framework='np')",
            safetensors.numpy.save_file,
        ),
        ("import h5py; h5py.File('w' + '.dat').close()", write_hdf5),
    ],
)
def test_weights_that_are_opened_from_rust_or_c(project, line, write):
    write({"w": normal(2)}, project.root / "w.dat")
    with_source(project, line)
    project.stage("save")  # a new process, in which the library is not imported yet
    assert "w.dat" in traced(project)
    reruns_once_after(project, lambda: write({"w": normal(3)}, project.root / "w.dat"))


@pytest.mark.parametrize("deps", [[], ["other/m.onnx"]])
def test_the_external_data_of_an_onnx_file(project, deps):
    with_source(project, "onnx.load('other/m.' + 'onnx')", deps=deps)
    (project.root / "other").mkdir()
    onnx.save(dense(), project.root / "other/m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    reruns_once_after(project, lambda: (project.root / "other/w").write_bytes(normal(8, 4, seed=1).tobytes()))


def test_only_variables_that_the_code_itself_reads_are_recorded_and_never_in_clear(project, monkeypatch, capsys):
    monkeypatch.setenv("CHECKPOINT", "a-secret-name")
    line = "import os, tempfile; os.getenv('CHECKPOINT'); os.environ.setdefault('MINE', '1'); os.path.expanduser('~')"
    with_source(project, f"{line}\ndict(os.environ)")
    reruns_once_after(project, lambda: monkeypatch.setenv("CHECKPOINT", "another"))
    assert traced(project).keys() == {"$CHECKPOINT", "$MINE"}
    assert not any("another" in file.read_text() for file in project.root.rglob("*.json"))
    assert "reads the whole environment" in capsys.readouterr().err
    monkeypatch.delenv("CHECKPOINT")
    monkeypatch.setenv("TRT_PIPELINE_FROZEN", "1")
    assert project.update("save") == set()


def test_weights_in_a_hidden_folder_of_the_home_and_a_variable_in_a_template(project, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RUN", "w")
    (tmp_path / ".app").mkdir()
    np.save(tmp_path / ".app/w.npy", normal(2))
    line = "import os, string, numpy\nname = string.Template('~/.app/$RUN.npy').substitute(os.environ)"
    with_source(project, f"{line}\nnumpy.load(os.path.expanduser(name))")
    reruns_once_after(project, lambda: np.save(tmp_path / ".app/w.npy", normal(3)))
    assert traced(project).keys() == {"$RUN", "~/.app/w.npy"}


def test_what_cannot_be_hashed_is_named(project, capsys):
    project.write("../else/c.txt", "")
    with_source(project, "import subprocess; subprocess.run(['git', '--version']); open('../else/c.txt').close()")
    project.update("save")
    assert "starts another process" in capsys.readouterr().err
    shutil.rmtree(project.root.parent / "else")
    assert project.update("save") == set()
    assert "../else/c.txt, whose folder is not on this machine" in capsys.readouterr().err


def test_imports_and_the_codes_own_scratch_files_are_not_recorded(project, capsys):
    project.write("models/helper.py", "")
    scratch = """import helper, sklearn, tempfile, pathlib
with tempfile.TemporaryDirectory() as d: (p := pathlib.Path(d, 'x')).write_text(''); p.read_text(); p.exists()
with open('log.txt', 'a') as log: log.write('ran')
open('log.txt').close()"""
    with_source(project, scratch)
    project.update("save")
    assert traced(project) == {} and "warning" not in capsys.readouterr().err


def test_a_file_that_the_comparison_reads(project):
    project.write(
        "check.py", "def compare(outputs, reference):\n    with open('error.txt') as f: return float(f.read())"
    )
    project.write("error.txt", "0")
    project.single("onnx", dense(), engine={"validate": {"compare": "check.py:compare"}})
    assert project.entry()["status"] != "failed"
    project.write("error.txt", "1")
    assert project.update() == {"validate@e", "benchmark@e"}
    assert project.metrics["engines"]["e"]["status"] == "failed"


def test_under_dvc_a_second_run_changes_nothing_and_a_clone_knows_what_was_read(project):
    source = """import numpy, onnx
def build():
    model = onnx.load('models/m.onnx')
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(numpy.load('run/.best/w.npy'), 'w'))
    return model"""
    project.write("models/m.onnx", dense())
    project.write("models/net.py", source)
    project.write("run/.best/w.npy", "")
    np.save(weights := project.root / "run/.best/w.npy", normal(8, 4))
    project.single("onnx", "models/net.py:build", {"x": normal(4, 8)})
    project.with_dvc().repro("export")
    project.commit()
    assert stages_run(project.repro("export")) == {"plan"}
    assert project.git("status", "--short") == ""

    clone = project.clone("clone")
    np.save(clone.root / "run/.best/w.npy", normal(8, 4, seed=1))
    assert "save m: run/.best/w.npy changed" in clone.command("status", ok=False)

    np.save(weights, normal(8, 4, seed=1))
    assert "save@m" in stages_run(project.repro("save"))
    np.save(weights, normal(8, 4))
    assert stages_run(project.repro("save")) == {"plan"}, "the run cache has it"


@pytest.mark.parametrize(
    "choice",
    [
        'Path("runs/latest").resolve() / "w.npy"',
        'Path("runs", os.readlink("runs/latest"), "w.npy")',
        'max(glob.glob("runs/?/w.npy"), key=os.path.getmtime)',
        'max(Path("runs").glob("?/w.npy"), key=lambda file: file.stat().st_mtime_ns)',
        'max(os.scandir("runs"), key=lambda entry: entry.stat().st_mtime).path + "/w.npy"',
    ],
)
def test_a_checkpoint_that_is_picked_by_a_link_or_by_its_time_is_followed(project, choice):
    def make_latest(name, time):
        (link := project.root / "runs/latest").unlink(missing_ok=True)
        link.symlink_to(name)
        for path in (f"runs/{name}/w.npy", f"runs/{name}"):
            os.utime(project.root / path, (time, time))

    for seed, name in enumerate("ab"):
        (project.root / "runs" / name).mkdir(parents=True)
        np.save(project.root / "runs" / name / "w.npy", normal(8, 4, seed=seed))
        make_latest(name, 100 + seed)
    head = "import glob, os, numpy\nfrom pathlib import Path\nfrom support import dense\n"
    project.write("models/net.py", f"{head}def build(): return dense(numpy.load({choice}))")
    project.single("onnx", "models/net.py:build")
    assert project.update("save") and not project.update("save")
    make_latest("b", 200)
    assert not project.update("save")
    make_latest("a", 300)
    assert project.update("save") == {"save@m"}
