"""What is in a key, and so what reruns."""

import json
import os
import shutil
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import HAS_GPU, REPOSITORY, Project, dense, graph, normal, shell

from pipeline.dependencies import libraries, memo
from pipeline.errors import PipelineError
from pipeline.project import params, planner
from pipeline.project.layout import Layout
from pipeline.runtime.manifest import Gpu
from pipeline.stages import runner
from pipeline.workflow import host
from pipeline.workflow.key import Key

SOURCE = "import onnx\n{}\ndef build(): return onnx.load('models/m.onnx')"


def keys(project):
    return planner.make(params.load(project.params))


def changed(before, after):
    return {str(key) for job, key in after.items() if before.get(job) != key} - {"report", "gate", "package"}


def with_source(project, line, **model):
    project.write("models/m.onnx", dense())
    project.write("models/net.py", SOURCE.format(line))
    project.single("onnx", "models/net.py:build", {"x": normal(4, 8)}, **{"deps": ["models/m.onnx"], **model})


def pretend_versions(monkeypatch, **versions):
    real = libraries.Libraries.version
    monkeypatch.setattr(libraries.Libraries, "version", lambda self, name: versions.get(name, real(self, name)))


def pretend_target(monkeypatch, capability, **versions):
    pretend_versions(monkeypatch, **versions)
    monkeypatch.setattr(host.Host, "gpu", Gpu("A card", capability))
    monkeypatch.setattr(host, "_probe", lambda backend: None)


OPTIONS = {
    "precision": (["fp32", "fp16"], {"precision", "build", "validate"}),
    "build": ([{}, {"optimization_level": 0}, {"tf32": False}, {"workspace": "1GiB"}], {"build"}),
    "validate": ([{}, {"max_error": 0.3}, {"min_cosine": 0.9}], {"validate"}),
    "dims": ([{}, {"batch": 2}, {"batch": {"max": 3}}], {"cases", "build"}),
}
ENGINES = st.fixed_dictionaries({name: st.sampled_from(values) for name, (values, _) in OPTIONS.items()})


@settings(max_examples=15)
@given(ENGINES, ENGINES)
def test_an_engines_options_change_exactly_the_keys_that_use_them(tmp_path_factory, first, second):
    project = Project(tmp_path_factory.getbasetemp() / "options")
    project.write("models/m.onnx", dense())
    plans = []
    for options in (first, second):
        models = {"m": {"framework": "onnx", "source": "models/m.onnx"}}
        project.configure(models=models, engines={"a": {"model": "m", **options}, "b": {"model": "m"}})
        plans.append(keys(project))
    stages = {stage for name, (_, stages) in OPTIONS.items() if first[name] != second[name] for stage in stages}
    if first["validate"] != second["validate"] and second["precision"] != "fp32":
        stages.add("precision")  # repair works to the budget
    if first["build"] != second["build"] and second["precision"] != "fp32":
        stages.add("validate")  # which builds again if the engine fails
    assert changed(*plans) == {f"{stage}@a" for stage in stages}


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("import helper", {"models/helper.py": ""}),
        ("def late():\n    from helper import x", {"models/helper.py": "import deep", "deep.py": ""}),
        ("import pkg.a", {"pkg/__init__.py": "", "pkg/a.py": "from .sub import b", "pkg/sub/b.py": ""}),
        ("from lib import a", {"src/lib/a.py": ""}),
        ("import importlib; importlib.import_module('helper')", {"models/helper.py": ""}),
    ],
)
def test_modules_that_a_model_imports_are_in_its_key(project, line, files):
    with_source(project, line)
    project.write("models/unrelated.py", "")
    for name, text in files.items():
        project.write(name, text)
    assert set(keys(project)["save", "m"].files) == {"models/net.py", "models/m.onnx", "models/data.npz", *files}


def test_libraries_that_a_model_imports_are_in_its_key(project):
    with_source(project, "import json, sklearn\ndef never():\n    import not_installed")
    found = keys(project)["save", "m"].libraries
    assert found["sklearn"] and not {"json", "not_installed"} & set(found)


def test_keys_are_the_same_in_another_folder_with_other_line_endings(project, tmp_path):
    with_source(project, "")
    other = Project(shutil.copytree(project.root, tmp_path / "elsewhere"))
    (other.root / "models/net.py").write_bytes(SOURCE.format("").replace("\n", "\r\n").encode())
    assert keys(project) == keys(other)


def test_an_edit_that_keeps_size_and_mtime_is_seen_and_an_idle_file_is_not_read(project, monkeypatch):
    monkeypatch.setattr(memo, "_SETTLED_NS", 0)
    path, remembered = project.write("w.bin", "a"), Layout(project.root).memo
    first, stat = remembered.digest(path), path.stat()
    assert remembered.of_file("bytes", path, lambda _: "read again") == first
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_text("b")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert remembered.digest(path) != first


@pytest.mark.parametrize(
    "change", [{"args": {"factor": 1.0}}, {"inputs": {"b": {"dtype": "float32"}, "a": {"dtype": "float32"}}}]
)
def test_a_setting_that_python_takes_for_equal_is_still_a_change(project, change):
    first = {"args": {"factor": 1}, "inputs": {"a": {"dtype": "float32"}, "b": {"dtype": "float32"}}}
    with_source(project, "", **first)
    planner.write(keys(project), Layout(project.root))
    with_source(project, "", **first | change)
    assert "save@m" in map(str, planner.write(keys(project), Layout(project.root)))


@settings(max_examples=15)
@given(ENGINES)
def test_a_key_reads_back_as_it_was_written(tmp_path_factory, options):
    project = Project(tmp_path_factory.getbasetemp() / "round-trip")
    project.single("onnx", dense(), engine=options)
    for key in keys(project).values():
        read = Key.from_json(json.loads(json.dumps(key.to_json())))
        assert (read, read.to_json()) == (key, key.to_json())


def test_a_comment_in_the_users_model_or_in_our_code_changes_no_key(project, tmp_path):
    with_source(project, "")
    project.stage("plan")
    ours = shutil.copytree(REPOSITORY / "pipeline", tmp_path / "upgrade/pipeline")
    (ours / "files.py").write_text("# A comment.\n" + (ours / "files.py").read_text("utf-8"), "utf-8")
    with_source(project, "'A docstring.'  # and a comment")
    path = os.pathsep.join(filter(None, [str(ours.parent), os.environ.get("PYTHONPATH")]))
    assert "new or changed: none" in project.stage("plan", PYTHONPATH=path)
    revisions = json.loads((ours / "workflow/revisions.json").read_text())
    (ours / "workflow/revisions.json").write_text(json.dumps(revisions | {"pipeline.workflow.steps.build": "next"}))
    assert "new or changed: 4." in project.stage("plan", PYTHONPATH=path), "build, report, gate and package"


@pytest.mark.parametrize(
    ("file", "images", "message"),
    [
        ("data/a.csv", None, r"models.m.data: data holds no samples"),
        ("data/a.npz", {"size": 8, "resize": "crop", "layout": "nchw", "scale": 1}, r"data holds no images"),
        ("data/a.png", None, r"(?s)models.m.images: say how.*resize \(stretch, crop, letterbox, fit\)"),
        ("data/a.png", {"size": 8}, r"images: add resize \(stretch, .*\); layout \(nchw, nhwc\); scale \(0.0039"),
    ],
)
def test_the_plan_refuses_data_that_cannot_be_read(project, file, images, message):
    project.write(file, "")
    project.single("onnx", dense(), data="data", images=images)
    with pytest.raises(PipelineError, match=message):
        keys(project)


def test_a_large_file_that_a_stage_only_repeats_is_stored_once_and_may_be_a_link(project, monkeypatch):
    monkeypatch.setattr("pipeline.files.LINKED_BYTES", 10_000)
    monkeypatch.setattr("pipeline.graph.files.LARGE_BYTES", 10_000)
    model = graph("(float[batch, 128] x) => (float[batch, 128] y) { y = MatMul(x, w) }", w=normal(128, 128))
    project.single(
        "onnx", model, engine={"build": {"optimization_level": 0}}, top={"package": {"allow_unverified": True}}
    )
    project.update("package")
    weights, engines = (list(project.root.glob(f"artifacts/**/{name}")) for name in ("model.onnx.data", "model.engine"))
    assert [(len(found), len({file.stat().st_ino for file in found})) for found in (weights, engines)] == [
        (4, 1),
        (3, 1),
    ]
    project.single("onnx", model, engine={"precision": "fp16"})
    assert project.entry()["status"] != "failed"


def test_a_new_tensorrt_rebuilds_and_does_not_export_again(project, monkeypatch):
    project.single("onnx", dense(), engine={"backend": "rtx"})
    before = keys(project)
    pretend_versions(monkeypatch, tensorrt_rtx="9.9")
    assert changed(before, keys(project)) == {"build@e", *(["validate@e", "benchmark@e"] if HAS_GPU else [])}


def test_a_stage_keeps_its_versions_where_a_library_is_missing_and_says_so_if_it_must_run(project, monkeypatch):
    project.single("onnx", dense())
    project.update()
    pretend_versions(monkeypatch, onnxsim=None)
    assert project.update() == set()
    shutil.rmtree(project.root / "artifacts/simplify")
    with pytest.raises(PipelineError, match=r"onnxsim is not installed.*pip install onnxsim==.*dvc pull"):
        project.update()


def test_frozen_keeps_the_versions_up_to_build(project, monkeypatch):
    project.single("onnx", dense())
    project.update("build")
    before = keys(project)
    pretend_versions(monkeypatch, numpy="9", onnxsim="9")
    monkeypatch.setenv("TRT_PIPELINE_FROZEN", "1")
    assert changed(before, keys(project)) == {"validate@e"}


@pytest.mark.parametrize(
    ("version", "gpu", "problem", "chosen"),
    [
        (None, True, None, "rtx"),
        ("11.0", False, None, "rtx"),
        ("11.0", True, "broken", "rtx"),
        ("11.0", True, None, "tensorrt"),
    ],
)
def test_auto_takes_tensorrt_only_where_it_is_usable(project, monkeypatch, version, gpu, problem, chosen):
    """TensorRT itself cannot be installed where these tests run, so the host's answers are given."""
    card = Gpu("NVIDIA L4", "8.9")
    pretend_versions(monkeypatch, tensorrt=version)
    monkeypatch.setattr(host.Host, "gpu", card if gpu else None)
    monkeypatch.setattr(host, "_probe", lambda backend: problem)
    project.single("onnx", dense())
    key = keys(project)["build", "e"]
    assert (key.settings.build.backend, key.gpu) == (chosen, card if chosen == "tensorrt" else None)


@pytest.mark.parametrize(
    ("capability", "rtx", "chosen"),
    [("8.9", "1.7.1", "rtx"), ("6.1", "1.7.1", "tensorrt"), ("9.0", "1.7.1", "tensorrt"), ("8.7", None, "tensorrt")],
)
def test_auto_takes_tensorrt_8_only_where_rtx_cannot_run(project, monkeypatch, capability, rtx, chosen):
    pretend_target(monkeypatch, capability, tensorrt="8.6.2", tensorrt_rtx=rtx)
    project.single("onnx", dense())
    assert keys(project)["build", "e"].settings.build.backend == chosen


@pytest.mark.parametrize("engine", [{"precision": "bf16"}, {"build": {"weight_streaming": True}}])
def test_what_tensorrt_8_lacks_is_refused_by_the_plan(project, monkeypatch, engine):
    pretend_target(monkeypatch, "8.7", tensorrt="8.6.2")
    project.single("onnx", dense(), engine={"backend": "tensorrt", **engine})
    with pytest.raises(PipelineError, match=r"params.yaml.*10\.[01]"):
        keys(project)


def test_a_frozen_target_keeps_the_prepared_graph_and_builds_with_its_own_tensorrt(project, monkeypatch):
    project.single("onnx", dense(), {"x": normal(8, 8)}, {"precision": "fp16"})
    project.update("precision")
    before = keys(project)
    pretend_target(monkeypatch, "8.7", tensorrt="8.6.2", tensorrt_rtx=None, numpy="1.26.4", onnxsim="0.7.3")
    monkeypatch.setenv("TRT_PIPELINE_FROZEN", "1")
    after = keys(project)
    assert changed(before, after) == {"build@e", "validate@e", "benchmark@e"}
    assert (after["build", "e"].settings.build.backend, after["build", "e"].libraries["tensorrt"]) == (
        "tensorrt",
        "8.6.2",
    )


def test_a_frozen_target_builds_what_a_workstation_with_its_gpu_and_no_tensorrt_has_planned(project, monkeypatch):
    project.single("onnx", dense(), engine={"backend": "tensorrt", "build": {"tune": True}})
    pretend_target(monkeypatch, "9.0", tensorrt=None)
    project.update("precision")
    pretend_target(monkeypatch, "9.0", tensorrt="8.6.2", numpy="1.26.4")
    monkeypatch.setenv("TRT_PIPELINE_FROZEN", "1")
    assert keys(project)["build", "e"].libraries["numpy"] == "1.26.4"


def test_an_engine_that_cannot_be_built_here_fails_or_is_skipped_if_optional(project, monkeypatch):
    pretend_versions(monkeypatch, tensorrt=None)
    project.single("onnx", dense(), engine={"backend": "tensorrt"})
    with pytest.raises(PipelineError, match="pip install tensorrt"):
        project.update()
    project.single("onnx", dense(), engine={"backend": "tensorrt", "optional": True})
    entry = project.entry()
    assert (entry["status"], entry["reason"]) == ("skipped", "TensorRT is not installed (pip install tensorrt)")


def test_a_planned_job_refuses_files_that_changed_after_the_plan(project):
    project.single("onnx", dense())
    project.update("save")
    project.write("models/m.onnx", dense(normal(8, 4, seed=1)))
    with pytest.raises(PipelineError, match="has changed since the plan"):
        runner.run_planned(project.params, "save", "m")


def test_metrics_from_another_plan_are_marked_stale_and_removed_engines_go(project):
    models = {"m": {"framework": "onnx", "source": "models/m.onnx"}}
    project.write("models/m.onnx", dense())
    project.configure(models=models, engines={"a": {"model": "m"}, "b": {"model": "m"}})
    project.update()
    project.configure(models=models, engines={"a": {"model": "m"}})
    project.update("save")
    assert project.metrics["stale"] is True
    project.update()
    assert (project.metrics["stale"], list(project.metrics["engines"])) == (False, ["a"])
    assert not (project.root / "stages/build/b.json").exists()


def test_the_plan_imports_no_framework_and_holds_no_absolute_path(project):
    with_source(project, "import torch")
    heavy = ["torch", "tensorflow", "onnx", "tensorrt_rtx", "dvc"]
    script = (
        f"import sys, pathlib; from pipeline.stages import plan; plan.run(pathlib.Path('params.yaml')); "
        f"print([m for m in {heavy} if m in sys.modules])"
    )
    project.single("torch", "models/net.py:build")
    assert shell(sys.executable, "-c", script, cwd=project.root).endswith("[]\n")
    for path in (project.root / "stages").rglob("*.json"):
        assert '"/' not in json.dumps(json.loads(path.read_text()))


def test_weights_that_python_cannot_see_opened_are_in_the_key(project):
    for name in ("models/w.safetensors", "tuned/config.json"):
        project.write(name, "")
    with_source(
        project,
        "WEIGHTS = 'w.safetensors'",
        args={"folder": "tuned", "here": ".", "cache_dir": "models", "word": "relu"},
    )
    assert set(keys(project)["save", "m"].files) - {"models/net.py", "models/m.onnx", "models/data.npz"} == {
        "models/w.safetensors",
        "tuned",
    }
