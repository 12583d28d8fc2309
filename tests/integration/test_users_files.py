"""The product overwrites or deletes only what it can show that it made."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import GOOD, dense, normal, shell

import pipeline
from pipeline.errors import PipelineError
from pipeline.files import cache_folder, hash_file, visible_files

X = normal(8, 8)
IN_THE_WAY = [
    "reports/index.html",
    "reports/summary.md",
    "reports/metrics.json",
    "reports/plots/error.json",
    "stages/save/m.json",
    "artifacts/package/app.whl",
    "artifacts/package.stale/app.whl",
    "artifacts/save/m/.checkpoint",
]


@pytest.mark.parametrize("name", IN_THE_WAY)
def test_init_and_the_plan_refuse_a_file_that_a_stage_would_replace(project, run, name):
    model, mine = project.write("models/m.onnx", dense()), project.write(name, '{"mine": 1}')
    assert name in run("init", project.root, "--from", model, code=1) and not project.params.exists()
    project.single("onnx", dense())
    with pytest.raises(PipelineError, match=name):
        project.update("package")
    assert mine.read_text() == '{"mine": 1}'


def test_files_that_arrive_later_survive_dvc_repro(project):
    project.single("onnx", dense(), {"x": X})
    project.with_dvc().record()
    beside = [project.write(name, "{}") for name in ("stages/build/own.json", "reports/own.md", "artifacts/own/a")]
    inside = project.write("artifacts/validate/e/notes.txt", "mine")
    project.single("onnx", dense(-normal(8, 4)), {"x": X})
    assert "artifacts/validate/e/notes.txt" in project.repro(ok=False)
    assert "notes.txt" in project.stage("validate", "--planned", ok=False)
    inside.rename(project.root / "notes.txt")
    project.update("package")
    project.stage("build", "--planned")
    assert [file.read_text() for file in beside] == ["{}"] * 3


def contents(folder):
    return {file: hash_file(file) for file in visible_files(folder)}


def test_optimize_keeps_a_file_that_its_manifest_does_not_vouch_for(tmp_path):
    pipeline.optimize(dense(), X, output_dir=tmp_path)
    (tmp_path / "model.engine").write_text("another tool has built this since")
    before = contents(tmp_path)
    with pytest.raises(PipelineError, match=r"holds model\.engine"):
        pipeline.optimize(dense(), X, output_dir=tmp_path)
    assert contents(tmp_path) == before


def test_optimize_keeps_the_users_own_processor(tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=8, max_position_embeddings=16, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "tiny")
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(tmp_path / "tiny")
    (tmp_path / "texts.txt").write_text("a b\nb\n")
    (mine := tmp_path / "out/processor/tokenizer.json").parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(PipelineError, match=r"holds processor/tokenizer\.json"):
        pipeline.optimize(tmp_path / "tiny", tmp_path / "texts.txt", output_dir=tmp_path / "out")
    assert visible_files(tmp_path / "out") == [mine] and mine.read_text() == "mine"


def test_a_failed_engine_does_not_replace_a_good_one(tmp_path):
    assert pipeline.optimize(dense(), X, output_dir=tmp_path).status == GOOD
    before = contents(tmp_path)
    strict = {"precision": "fp16", "repair": False, "validate": {"max_error": 1e-9}}
    result = pipeline.optimize(dense(), X, output_dir=tmp_path, **strict)
    assert result.status == "failed" and contents(tmp_path) == before
    assert pipeline.Verdict.load(result.folder / "verdict.json").status == "failed"


def test_a_full_disk_is_named_and_the_earlier_engine_stays(tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx")
    pipeline.optimize(tmp_path / "m.onnx", X, output_dir=tmp_path / "out")
    before = contents(tmp_path / "out")
    script = (
        "import resource, numpy, pipeline; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000));"
        "pipeline.optimize('m.onnx', numpy.ones((9999, 8), 'f'), output_dir='out')"
    )
    log = shell(sys.executable, "-c", script, cwd=tmp_path, ok=False)
    assert (
        "PipelineError: A file cannot be written, as the disk is full" in log and contents(tmp_path / "out") == before
    )


def test_the_samples_of_a_killed_call_go_with_the_next_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path / "cache"))
    onnx.save(dense(), tmp_path / "m.onnx")
    script = (
        "import numpy, pipeline\n"
        "def samples():\n    yield numpy.ones((4, 8), 'f')\n    print('spooled', flush=True)\n    input()\n"
        "pipeline.optimize('m.onnx', samples())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as waiting:
        assert b"spooled" in waiting.stdout.readline()
        (mine := cache_folder() / "tmp/mine").mkdir()
        pipeline.optimize(dense(), X)
        assert list(cache_folder().glob("tmp/**/*.npz")), "those of a running call stay"
        waiting.kill()
    pipeline.optimize(dense(), np.float32(X))
    assert os.listdir(cache_folder() / "tmp") == [mine.name]  # noqa: PTH208
