"""No engine counts as good, or is served, on less than its settings ask for."""

import numpy as np
import onnx
import pytest
from support import GOOD, HAS_GPU, dense, graph, normal

import pipeline
from pipeline import tasks
from pipeline.errors import BadSetting, EngineError, PipelineError, SettingsError
from pipeline.project import params
from pipeline.runtime import Engine

X = normal(8, 8)
FAILING = {"precision": "fp16", "repair": False, "validate": {"max_error": 1e-9}}


def test_a_failed_engine_loads_only_when_that_is_asked_for(project, run):
    result = pipeline.optimize(dense(), X, **FAILING)
    project.single("onnx", dense(), {"x": X}, FAILING)
    project.update()
    folders = result.folder, result.folder / "model.engine", project.engine_folder()
    for load in (lambda _: result.load(), Engine.load, tasks.load):
        for folder in folders:
            with pytest.raises(EngineError, match=r"(?s)has failed validation.*allow_failed=True"):
                load(folder)
    assert "--allowFailed" in run("infer", result.folder, code=1)
    assert ("needs an NVIDIA GPU" in run("infer", result.folder, "--allowFailed", code=int(not HAS_GPU))) != HAS_GPU
    if HAS_GPU:
        with result.load(allow_failed=True) as engine:
            assert engine({"x": X})["y"].shape == (8, 4)


@pytest.mark.engine_or_graph
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_low_precision_on_random_inputs_is_unverified_and_all_say_how_to_add_samples(project, capsys, precision):
    project.single("onnx", dense(), engine={"precision": precision})
    entry = project.entry()
    assert entry["status"] == "unverified" and "Add real samples: `data`" in entry["reason"]
    capsys.readouterr()
    project.update("package")
    out, err = capsys.readouterr()
    assert "Only random inputs have checked e. Add real samples" in err and "e is unverified. Add real samples" in out


@pytest.mark.engine_or_graph
def test_the_graphs_own_types_count_as_its_precision():
    half = graph("(float16[batch, 8] x) => (float16[batch, 4] y) { y = MatMul(x, w) }", w=np.float16(normal(8, 4)))
    assert pipeline.optimize(half).verdict.needs_samples
    exact = pipeline.optimize(dense())
    assert exact.status == GOOD and not exact.verdict.needs_samples


@pytest.mark.parametrize("validate", [{"min_accuracy": 0.9}, {"max_accuracy_drop": 0.1}, {"metric": lambda *_: 1.0}])
def test_a_score_of_a_few_labelled_samples_meets_no_tolerance(validate):
    feeds = [{"x": X[:2], "labels": (X[:2] @ normal(8, 4)).argmax(1)}, {"x": normal(100, 8)}]
    with pytest.raises(BadSetting, match="only 2 of 102 samples have usable `labels`"):
        pipeline.optimize(dense(), feeds, validate=validate)


def with_keys(project, text):
    project.single("onnx", dense())
    project.params.write_text(project.params.read_text() + text + "\n")
    return params.load(project.params)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("Gate: {require_gpu: true}", "Did you mean 'gate'"),
        ("gates: {require_gpus: true}", "Did you mean 'gate'"),
        ("default: {validate: {max_error: 0.001}}", "Did you mean 'defaults'"),
        ("Engines: {f: {model: m}}", "Did you mean 'engines'"),
        ("PACKAGE: {allow_unverified: true}", "Did you mean 'package'"),
        ("validate: {max_error: 0.001}", "Indent it below an engine"),
        ("validation: {min_acuracy: 0.9}", "as 'validate'"),
        ("dims: {batch: {max: 8}}", "Indent it below an engine"),
        ("max_error: 0.001", "Indent it below `validate`"),
        ("baseline: v1\ngate:", "Indent it below `gate`"),
    ],
)
def test_our_keys_are_not_dropped_at_the_top_level(project, text, advice):
    with pytest.raises(SettingsError, match=rf"params.yaml:8: .*would be ignored.*{advice}"):
        with_keys(project, text)


@pytest.mark.parametrize(
    "text",
    [
        "validate: {split: 0.2, metric: f1}",
        "validate: true",
        "default: resnet",
        "model: {layers: 3}",
        "gates: 4",
        "precision: 16",
        "baseline: bert",
        "dims: {hidden: 128}",
        "build: {image: cuda}",
        "train: {model: m, max_error: 1}",
        "validate: &strict {max_error: 0.001}",
        "7: 8",
    ],
)
def test_other_tools_keys_are_welcome(project, text):
    assert list(with_keys(project, text).engines) == ["e"]


@pytest.mark.parametrize("stage", ["{cmd: x, params: [min_accuracy]}", "{cmd: 'x ${min_accuracy}'}"])
def test_a_key_that_a_stage_reads_is_that_stages(project, stage):
    project.write("dvc.yaml", f"stages: {{evaluate: {stage}}}")
    assert list(with_keys(project, "min_accuracy: 0.9").engines) == ["e"]


def test_a_skipped_rewrite_does_not_let_a_known_fault_through(tmp_path):
    text = """(float[batch, 2, 4, 4] x) => (float[batch, 2, 1, 1] y) {
        y = MaxPool<kernel_shape=[2, 2], strides=[4, 4], ceil_mode=1>(x)
    }"""
    onnx.save(graph(text, 22), tmp_path / "m.onnx")
    with pytest.raises(PipelineError, match="would keep a last window"):
        pipeline.optimize(tmp_path / "m.onnx", normal(4, 2, 4, 4), skip_rewrites=["ceil-mode"])
