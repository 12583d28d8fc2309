"""Each task's example, against the library that its model comes from."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from support import GOOD, RTX, fetch, shell

from end_to_end.test_examples import copy
from pipeline import tasks
from pipeline.data import images
from pipeline.data.store import Reference
from pipeline.runtime import generation
from pipeline.tasks.audio import sound

pytestmark = [pytest.mark.slow, pytest.mark.engine_or_graph]
NEAR_TIE = 0.1  # between two logits
ULTRALYTICS = "ultralytics==8.4.190 ultralytics-thop opencv-python-headless polars polars-runtime-32 matplotlib"


def built(name, folder):
    project = copy(name, folder)
    project.repro()
    assert {(entry["status"], *entry["warnings"]) for entry in project.metrics["engines"].values()} == {(GOOD,)}
    return project


def test_an_embedding_from_a_hub_name_and_a_text_file(tmp_path, run, loadable):
    name, example = "sentence-transformers/all-MiniLM-L6-v2", copy("embedding", tmp_path)
    params = example.params.read_text()
    example.params.unlink()
    run("init", example.root, "--from", f"hf://{name}", "--data", example.root / "models/texts.txt")
    assert [line for line in params.splitlines() if "revision" in line or "task" in line] == [
        line for line in example.params.read_text().splitlines() if "revision" in line or "task" in line
    ]
    example.params.write_text(params)
    example.repro()
    texts = ["cat", "Zürich", "", "a long text " * 200, *(example.root / "models/texts.txt").read_text().splitlines()]
    with tasks.load(example.engine_folder("minilm-fp16")) as embed:
        got = np.concatenate([embed(texts)["embedding"], embed(["cat"])["embedding"]])
    assert (got * SentenceTransformer(name, device="cpu").encode([*texts, "cat"])).sum(axis=1).min() > 0.999
    assert example.metrics["engines"]["minilm-fp16"]["status"] == GOOD


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_generation_gives_the_greedy_text_of_transformers(tmp_path, loadable, name):
    project = copy("generation", tmp_path)
    if "Smol" in name:
        model = {"source": f"hf://{name}", "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac", "max_length": 64}
        engines = {"gpt2-fp16": {"model": "m", "precision": "fp16"}}
        model |= {"framework": "torch", "task": "generation", "data": "models/prompts.txt"}
        project.configure(models={"m": model}, engines=engines)
    project.repro()
    assert project.metrics["engines"]["gpt2-fp16"]["status"] == GOOD
    source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, same = transformers.AutoTokenizer.from_pretrained(name), 0
    with tasks.load(project.engine_folder("gpt2-fp16")) as task:
        for prompt in ("The capital of France is", "Once upon a time,", "def fibonacci(n):", "She opened the door and"):
            given, options = tokenizer(prompt, return_tensors="pt"), {"do_sample": False, "max_new_tokens": 32}
            made = source.generate(**given, **options, return_dict_in_generate=True, output_logits=True)
            gaps = [float(-logits[0].topk(2).values.diff()) for logits in made.logits]
            clear = next((step for step, gap in enumerate(gaps) if gap < NEAR_TIE), len(gaps))
            tokens, text = made.sequences[0, given["input_ids"].shape[1] :], task.generate(prompt, 32)
            assert text.startswith(tokenizer.decode(tokens[:clear], skip_special_tokens=True))
            same += text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert same >= 2  # or near-ties would have excused everything


def test_whisper_gives_the_transcript_of_transformers(tmp_path, run, loadable, monkeypatch):
    project = built("whisper", tmp_path)
    assert list(project.metrics["engines"]) == ["whisper-fp16/encoder", "whisper-fp16/decoder"]
    *_, (last, _) = Reference(project.root / "artifacts/reference/whisper/decoder").steps()
    assert last["position"] == 127
    source = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    files = sorted(project.root.glob("models/speech/*"))
    features = processor([sound(file, 16000) for file in files], sampling_rate=16000, return_tensors="pt")
    want = processor.batch_decode(source.generate(features["input_features"]), skip_special_tokens=True)
    assert "the first train to the airport" in want[0].lower()
    for language in ([], ["--language", "en"]):
        assert (
            run("infer", project.engine_folder("whisper-fp16"), "--input", *files, *language, "--json")["texts"] == want
        )
    timed = processor.tokenizer.convert_tokens_to_ids(["<|0.00|>", "a", "<|1.00|>"])  # a model seldom writes these
    monkeypatch.setattr(generation.Decoding, "generate", lambda *_: [timed])
    with tasks.load(project.engine_folder("whisper-fp16")) as task:
        assert task.engines[1].manifest.task["plain_tokenizer"]
        assert task.generate(files[0]) == processor.decode(timed, skip_special_tokens=True) == "a"


def test_a_yolo_keeps_its_map_in_fp16_and_int8_and_its_own_nms_export_builds(tmp_path, run, loadable, monkeypatch):
    (library := tmp_path / "library").mkdir()
    fetch(library, *ULTRALYTICS.split(), "contourpy", "cycler", "fonttools", "kiwisolver", "pyparsing")
    own = {"PYTHONPATH": library, "YOLO_CONFIG_DIR": library, "YOLO_OFFLINE": 1, "YOLO_AUTOINSTALL": False}
    for name, value in own.items():
        monkeypatch.setenv(name, str(value))
    project = copy("yolo", tmp_path)
    if RTX >= (1, 7):
        project.params.write_text(project.params.read_text().replace(", backend: tensorrt, optional: true", ""))
    shell(sys.executable, "train.py", cwd=project.root)
    project.repro()
    for name, entry in project.metrics["engines"].items():
        if not (name == "shapes-int8" and entry["status"] == "skipped"):
            assert entry["status"] == GOOD and entry["accuracy"] >= entry["source_accuracy"] - 0.01 > 0.5

    assert "ultralytics" in (project.root / "stages/save/shapes.json").read_text()
    photo = project.root / "data/images/0003.png"
    (found,) = run("infer", project.engine_folder("shapes-fp16"), "--input", photo, "--json")["detections"].values()
    label, x, y, *_ = np.loadtxt(project.root / "data/labels/0003.txt", ndmin=2)[0]
    centres = [np.reshape(each["box"], (2, 2)).mean(axis=0) for each in found if each["label"] == label]
    assert abs(np.array(centres) - np.multiply((x, y), images.opened(photo, "L").size)).max(axis=1).min() < 4

    predict = f"print(u.YOLO('shapes.pt').predict('{photo}', imgsz=128, rect=False)[0].boxes.data[0].tolist())"
    wanted = json.loads(
        shell(sys.executable, "-c", f"import ultralytics as u; {predict}", cwd=project.root / "models").splitlines()[-1]
    )
    with tasks.load(project.engine_folder("shapes-fp16")) as task:
        best = task.predict([photo])[0][0]
    assert np.allclose(best["box"], wanted[:4], atol=1) and abs(best["score"] - wanted[4]) < 0.02

    export = "import ultralytics as u; u.YOLO('shapes.pt').export(format='onnx', nms=True, imgsz=128, simplify=False)"
    shell(sys.executable, "-c", export, cwd=project.root / "models")
    monkeypatch.undo()
    flags = ["--backend=rtx", f"--data={project.root / 'data/images'}", "--resize=letterbox", "--json"]
    result = run("convert", project.root / "models/shapes.onnx", *flags)
    assert (result["status"], result["rewrites"]["fixed-nms"]) == (GOOD, 3)
