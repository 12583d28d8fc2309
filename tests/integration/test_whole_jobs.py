"""Serving a task: batches, streams, pairs and files. The models are tiny, with random weights."""

import itertools
import json
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder
from support import BACKEND, DEVICE, GOOD, HAS_GPU, assert_close, shell

import pipeline
from integration.test_own_calls import MLP, photos, sentence_model
from integration.test_tasks import SIZES, TEXTS, WORDS, saved
from pipeline import tasks
from pipeline.errors import PipelineError
from pipeline.runtime import EngineError, InputError
from pipeline.tasks import image_settings
from pipeline.tasks.processors import Pretrained

pytestmark = pytest.mark.engine_or_graph


def sentences(count, longest=30):
    draw = np.random.default_rng(0)
    return [" ".join(draw.choice(WORDS[2:], draw.integers(1, longest))) for _ in range(count)]


def in_one_list(pairs):
    refilled = []
    for refilled[:] in pairs:
        yield refilled


def optimized(project, samples, **settings):
    result = pipeline.optimize(project.root / "models/net", samples, **settings)
    assert result.status == GOOD, result.reason
    return result


def test_a_stream_of_texts_runs_at_tuned_shapes_and_comes_back_in_order(project, monkeypatch):
    source, texts = sentence_model(project), sentences(2500)
    result = optimized(project, TEXTS)
    assert result.verdict.padding["sequence"].same_result
    with tasks.load(result.folder, DEVICE) as task, ThreadPoolExecutor(3) as pool:
        engine, shapes = task.engines[0], set()
        real = engine.run_all
        monkeypatch.setattr(
            engine, "run_all", lambda own: shapes.update(f["input_ids"].shape for f in own) or real(own)
        )
        for got in pool.map(task.predict, [texts, iter(texts), np.array(texts)]):
            assert np.abs(np.array(got) - source.encode(texts)).max() < 5e-3
        assert (
            {(64, 16), (64, 24)} <= shapes <= {p.shapes["input_ids"].opt for p in engine.manifest.profiles if p.exact}
        )
        assert task.predict([]) == []
        with pytest.raises(InputError, match=r"Sample 1501 \('None'\): This engine takes text"):
            (got := []).extend(task.map([*texts[:1500], None, *texts]))
        assert len(got) == 1500
        tracemalloc.start()
        peaks = [
            sum(1 for _ in task.map(itertools.repeat("a dog", n))) and tracemalloc.get_traced_memory()[1]
            for n in (10_000, 60_000)
        ]
        tracemalloc.stop()
        assert peaks[1] < peaks[0] + 2**21
    with pytest.raises(EngineError, match="is closed"):
        task.predict(["a"])


def test_default_lengths_give_way_to_the_users_batch_sizes(project):
    saved(project, transformers.BertModel, **MLP, max_position_embeddings=512)
    project.single(
        "torch", "models/net", task="embedding", data="texts.txt", dims={"batch": {"opt": [1, 2, 3, 4], "max": 4}}
    )
    project.update("reference")
    found = json.loads((project.root / "artifacts/reference/m/reference.json").read_text())["ranges"]
    assert found["sequence"]["opt"] == [32, 128, 512]


def test_outputs_for_each_token_are_as_long_as_the_longest_text(project):
    model, tokenizer = saved(project, transformers.BertModel, **MLP)
    texts = sentences(100, longest=20)  # longer than any sample
    given = tokenizer(texts, padding=True, return_tensors="pt")
    with tasks.load(optimized(project, TEXTS, max_length=22).folder, DEVICE) as task:
        assert task.engines[0].manifest.dims["sequence"].max == 22
        assert_close(task(texts)["last_hidden_state"], model(**given).last_hidden_state.detach())


def test_a_reranker_scores_pairs_as_its_library_does_from_python_and_from_files(project, loadable, run):
    model, tokenizer = saved(project, transformers.BertForSequenceClassification, num_labels=1, **MLP)
    torch.nn.init.constant_(model.classifier.bias, 1.5)  # the relative error of a logit near zero means little
    model.save_pretrained(project.root / "models/net")
    pair = tokenizers.processors.TemplateProcessing("$A", "$A:0 0:0 $B:1", [("0", WORDS.index("0"))])
    tokenizer.backend_tokenizer.post_processor = pair
    names = ["input_ids", "token_type_ids", "attention_mask"]
    own = {"tokenizer_object": tokenizer.backend_tokenizer, "pad_token": "[PAD]", "model_input_names": names}
    transformers.PreTrainedTokenizerFast(**own).save_pretrained(project.root / "models/net")
    pairs = list(itertools.pairwise(sentences(80)))
    file = project.write("pairs.tsv", "".join(f"{query}\t{passage}\n" for query, passage in pairs))
    wanted, folder = (
        CrossEncoder(str(project.root / "models/net"), device="cpu").predict(pairs),
        optimized(project, file).folder,
    )
    with tasks.load(folder) as task:
        assert_close(task.predict(pairs), wanted)
        assert_close(task.predict(in_one_list(pairs)), wanted)
        with pytest.raises(InputError, match="takes pairs of texts"):
            task.predict(["a dog\ta cat"])
    run("infer", folder, "--input", file, "--output", "scores.npy", "--device", DEVICE)
    assert_close(np.load("scores.npy"), wanted)
    run("infer", folder, "--text", *pairs[0], "--output", "scores.jsonl")
    line = json.loads((project.root.parent / "scores.jsonl").read_text())
    assert line == {"sample": list(pairs[0]), "answer": pytest.approx(wanted[0], abs=2e-3)}
    assert "is inside" in run("infer", folder, "--input", project.root, "--output", project.root / "a.jsonl", code=2)
    project.write("bad.tsv", file.read_text() + "one text\n")
    message = run("infer", folder, "--input", project.root / "bad.tsv", "--output", "scores.npy", code=1)
    assert "bad.tsv:80 has 1 columns" in message and "79 answers before it are in scores.partial.npy" in message
    assert_close(np.load("scores.partial.npy"), np.load("scores.npy"))


def test_images_are_served_from_paths_bytes_and_folders_without_pytorch(project, loadable, run):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=12, **SIZES, **MLP)
    for part in (
        transformers.ViTForImageClassification(config),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 16}),
    ):
        part.save_pretrained(project.root / "models/net")
    files = photos(project, 40)
    wanted = transformers.pipeline("image-classification", str(project.root / "models/net"))(list(map(str, files)))
    folder = optimized(project, [file.read_bytes() for file in files[:4]]).folder
    with tasks.load(folder) as task:
        got = task.predict([*files[:20], *(file.read_bytes() for file in files[20:])], top_k=5)
        assert_close(
            [[each["score"] for each in own] for own in got], [[each["score"] for each in own] for own in wanted]
        )
        assert [len(task.predict(files[:1], **own)[0]) for own in ({}, {"top_k": None})] == [10, 12]
        with pytest.raises(InputError, match=r"Sample 2 \(.*none\.png"):
            task.predict([files[0], files[0].with_name("none.png")])
    assert run("infer", folder, "--input", files[0].parent, "--output", "labels.jsonl", "--json")["answers"] == 40
    with pytest.raises(PipelineError, match=r"preprocess: the samples are made with .*mean \[0.5"):
        optimized(project, files[:2], preprocess={"scale": 1 / 255, "mean": 0.45, "std": 0.5})
    with pytest.raises(PipelineError, match=r"sample 1, 'none\.jpg', is not an existing file"):
        optimized(project, ["none.jpg", *files])
    code = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; from pipeline import tasks; "
    code += f"print(tasks.load({str(folder)!r}, {DEVICE!r}).predict([{str(files[0])!r}])[0][0]['label'])"
    assert shell(sys.executable, "-c", code, cwd=project.root).split()[-1] == got[0][0]["label"]


@pytest.mark.parametrize(
    ("processor", "wanted"),
    [
        (transformers.ViTImageProcessor(), {"resize": "stretch", "interpolation": "bilinear"}),
        (transformers.CLIPImageProcessor(), {"shorter_side": 224, "interpolation": "bicubic"}),
        (transformers.BitImageProcessor(size={"shortest_edge": 256}), {"shorter_side": 256, "size": [224, 224]}),
        (transformers.DeiTImageProcessor(), None),
        (transformers.DetrImageProcessor(), None),
    ],
)
def test_settings_stand_for_a_processor_only_where_they_give_its_pixels(processor, wanted):
    (found := Pretrained("")).of_images = processor
    settings = image_settings.of(found)
    assert settings is None if wanted is None else wanted.items() <= settings.to_json().items()


def test_a_batch_of_prompts_goes_in_by_blocks_and_outgrows_the_short_cache(project):
    own = {"bos_token_id": 0, "eos_token_id": None, "max_position_embeddings": 128, "tie_word_embeddings": False}
    model, tokenizer = saved(project, transformers.GPT2LMHeadModel, **own)
    prompts = [*sentences(35, longest=12), "cat " * 70, "a " * 128]
    result = optimized(project, TEXTS, max_samples=2)
    with tasks.load(result.folder, DEVICE) as task:
        assert task.engines[0].manifest.dims["cache"].opt == (64, 128)
        texts, same = task.generate(prompts, 70), 0
        assert task.generate(prompts[:2], 0) == ["", ""]
        with pytest.raises(InputError, match=r"Sample 2 .* has 129 tokens"):
            task.generate(["a", "a " * 129])
    for prompt, text in zip(prompts, texts, strict=True):
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        made = model.generate(ids, do_sample=False, max_new_tokens=min(70, 129 - ids.shape[1]))[0, ids.shape[1] :]
        same += text.split() == tokenizer.decode(made, skip_special_tokens=True).split()
    assert max(len(text.split()) for text in texts) > 64
    assert same >= len(prompts) - 4 * HAS_GPU  # TF32 can turn a near-tie


def test_the_report_has_a_tasks_rate_where_a_gpu_has_timed_it(project):
    sentence_model(project)
    project.single("torch", "models/net", task="embedding", data="texts.txt", engine={"precision": "fp16"})
    job = project.entry().get("job")
    assert (job["samples_per_s"] > 0 < job["source_samples_per_s"]) if HAS_GPU else job is None
    assert ("Whole jobs" in (project.root / "reports/index.html").read_text(encoding="utf-8")) == HAS_GPU


def test_a_list_of_samples_is_checked_and_a_changed_one_is_not_missed(project):
    sentence_model(project)
    with pytest.raises(PipelineError, match="sample 2, 7, is not a text"):
        optimized(project, ["a dog", 7])
    with pytest.raises(PipelineError, match="Only a hub model prepares those"):
        pipeline.optimize(torch.nn.ReLU(), ["a dog"])
    assert [optimized(project, TEXTS[:count]).verdict.samples for count in (3, 4)] == [3, 4]


@pytest.mark.skipif(BACKEND.name != "rtx", reason="these are RTX's sure wins")
def test_an_fp16_engine_gets_the_backends_sure_wins_with_no_tuning(project):
    torch.manual_seed(0)
    net = transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **SIZES, **MLP))
    wins, samples = {"space-to-depth", "fused-qkv", "sigmoid-gelu"}, {"pixel_values": torch.randn(4, 3, 16, 16)}
    for settings, wanted in (
        ({"precision": "fp16"}, wins),
        ({"precision": "fp16", "skip_rewrites": ["sigmoid-gelu"]}, wins - {"sigmoid-gelu"}),
        ({"precision": "fp32"}, set()),
    ):
        result = pipeline.optimize(net, samples, **settings)
        assert (result.status, result.verdict.rewrites.keys() & wins) == (GOOD, wanted)


def test_a_model_that_padding_changes_gets_each_text_at_its_own_length(project):
    model, tokenizer = saved(
        project, transformers.ConvBertForSequenceClassification, embedding_size=32, num_labels=8, **MLP
    )
    wanted = [model(**tokenizer(text, return_tensors="pt")).logits[0].detach().numpy() for text in TEXTS * 3]
    with tasks.load(optimized(project, TEXTS, validate={"max_error": 0.02}).folder, DEVICE) as task:
        assert task.engines[0].manifest.task["ignores_padding"] is False
        assert_close(task(iter(TEXTS * 3))["logits"], wanted)
        late = task.map(TEXTS)
    with pytest.raises(EngineError, match="is closed"):
        next(late)


def test_a_folder_of_release_0_2_gets_its_labels_from_the_model_that_it_names(project):
    own = {"num_labels": 3, "problem_type": "multi_label_classification"}
    saved(project, transformers.BertForSequenceClassification, **MLP, **own)
    folder = optimized(project, TEXTS, output_dir=project.root / "engine").folder
    with tasks.load(folder, DEVICE) as task:
        wanted, manifest = task.predict(TEXTS), task.engines[0].manifest
    replace(manifest, task={k: manifest.task[k] for k in ("name", "location", "revision", "max_length")}).save(folder)
    with tasks.load(folder, DEVICE) as task:
        assert task.predict(TEXTS) == [[{**e, "score": pytest.approx(e["score"], abs=2e-3)} for e in a] for a in wanted]
    (project.root / "models/net/config.json").unlink()
    with tasks.load(folder, DEVICE) as task, pytest.raises(PipelineError, match="holds no labels"):
        task.predict(TEXTS)
