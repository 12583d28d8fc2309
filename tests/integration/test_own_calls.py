"""Each task answers as its library's own call does, or is refused. The models are tiny, with random weights."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import soundfile
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import DEVICE, GOOD, assert_close, shell

import pipeline
from integration.test_tasks import SIZES, TEXTS, WORDS, saved
from pipeline import tasks
from pipeline.cli import init
from pipeline.config.model import Images
from pipeline.data import images
from pipeline.data.interface import Interface
from pipeline.detection import boxes
from pipeline.errors import PipelineError
from pipeline.runtime.generation import Decoding
from pipeline.runtime.manifest import Tensor
from pipeline.tasks import embedding, generation, own_call, text
from pipeline.tasks.processors import Pretrained

slow = pytest.mark.slow
MLP = {"intermediate_size": 64}
GROUPED = {**MLP, "num_key_value_heads": 2}
BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "init_std": 0.15}


def served(project, data="texts.txt", **settings):
    result = pipeline.optimize(project.root / "models/net", project.root / data, **settings)
    assert result.status == GOOD, result.reason
    return tasks.load(result.folder, DEVICE)


def photos(project, count=3):
    files = [project.write(f"photos/{number}.png", "") for number in range(count)]
    for number, file in enumerate(files):
        coarse = np.random.default_rng(number).integers(0, 256, (5, 6, 3), np.uint8)
        Image.fromarray(coarse).resize((90 + 7 * number, 61)).save(file)
    return files


def check_greedy(project, model, tokenizer):
    with served(project, max_length=24, max_samples=2) as task:
        for prompt, count in (("the dog", 22), ("cat", 6)):
            given = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
            made = model.generate(**given, do_sample=False, max_new_tokens=count)[0, given["input_ids"].shape[1] :]
            wanted = tokenizer.decode([token for token in made.tolist() if token != 1], skip_special_tokens=True)
            assert task.generate(prompt, count).split() == wanted.split() != []
        assert task.generate(["cat", "a"], 3) == [task.generate("cat", 3), task.generate("a", 3)]
        assert task.predict(["cat"]) == [task.generate("cat")]


@pytest.mark.engine_or_graph
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("GPTNeoForCausalLM", {"attention_types": [[["global", "local"], 1]], "window_size": 5}),
        ("MptForCausalLM", {"max_seq_len": 24}),
        ("BartForCausalLM", {**BART, "forced_eos_token_id": 1}),
        ("BloomForCausalLM", {}),
        ("FalconForCausalLM", {"alibi": True, "multi_query": False, "parallel_attn": False}),
        pytest.param("FalconForCausalLM", {}, marks=slow),
        pytest.param("MistralForCausalLM", {**GROUPED, "sliding_window": 6}, marks=slow),
        pytest.param("Gemma2ForCausalLM", {**GROUPED, "head_dim": 8, "sliding_window": 6}, marks=slow),
        pytest.param("StableLmForCausalLM", GROUPED, marks=slow),
        pytest.param("OPTForCausalLM", {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.15}, marks=slow),
        pytest.param("GPTNeoXForCausalLM", MLP, marks=slow),
        pytest.param("GPTJForCausalLM", {"rotary_dim": 4}, marks=slow),
        pytest.param("GPTBigCodeForCausalLM", {}, marks=slow),
        pytest.param("PhiForCausalLM", MLP, marks=slow),
        pytest.param("MBartForCausalLM", {**BART, "forced_eos_token_id": None}, marks=slow),
        pytest.param("PegasusForCausalLM", {**BART, "forced_eos_token_id": None}, marks=slow),
    ],
)
def test_a_decoder_writes_what_generate_writes(project, kind, config):
    own = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "tie_word_embeddings": False, **config}
    check_greedy(project, *saved(project, getattr(transformers, kind), **own))


@pytest.mark.engine_or_graph
def test_the_generation_config_is_applied(project):
    model, tokenizer = saved(project, transformers.GPT2LMHeadModel, bos_token_id=0, eos_token_id=1)
    plain = model.generate(torch.tensor([[WORDS.index("cat")]]), max_new_tokens=3)[0].tolist()
    model.generation_config.update(repetition_penalty=1.4, suppress_tokens=plain[1:2], no_repeat_ngram_size=2)
    model.save_pretrained(project.root / "models/net")
    check_greedy(project, model, tokenizer)
    model.generation_config.update(stop_strings=["dog"])
    model.save_pretrained(project.root / "models/net")
    with pytest.raises(PipelineError, match="generation config has stop_strings"):
        served(project)


@pytest.mark.parametrize("seed", range(12))
def test_each_rule_of_a_generation_config_chooses_as_transformers_does(seed):
    torch.manual_seed(seed)
    draw = np.random.default_rng(seed)
    config = transformers.GPT2Config(
        **{**SIZES, "vocab_size": 8}, bos_token_id=0, eos_token_id=1, initializer_range=0.3
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    rules = {
        "repetition_penalty": 1.7,
        "no_repeat_ngram_size": int(draw.integers(2, 4)),
        "bad_words_ids": [draw.integers(2, 8, n).tolist() for n in (1, 2, 2)],
        "sequence_bias": [[draw.integers(2, 8, n).tolist(), 2.5] for n in (1, 2)],
        "min_new_tokens": 5,
        "forced_bos_token_id": 3,
        "forced_eos_token_id": 1,
        "begin_suppress_tokens": [2, 4, 5],
    }
    model.generation_config.update(**{name: value for name, value in rules.items() if draw.random() < 0.5})
    prompts = [draw.integers(2, 8, 1 + (seed + n) % 3).tolist() for n in range(3)]
    shapes = generation.Shapes(layers=2, heads=4, length=32, head_size=8)
    decoder, inputs = generation.Decoder(model, 32), tuple(Tensor(t.name, t.dtype, t.shape) for t in shapes.inputs)
    outputs = Tensor("logits", "float32", ("batch", 8)), replace(inputs[2], name="present")
    task = {"max_length": 32, **generation.rules(model.generation_config)}
    interface = Interface(inputs, "batch", None, shapes.ranges, {}, False, outputs, state=generation.STATE, task=task)

    def step(feed):
        return {k: v.detach().numpy() for k, v in decoder(**{k: torch.tensor(v) for k, v in feed.items()}).items()}

    made = Decoding(own_call.stand_in(interface, step), rows=4).generate(prompts, 12)
    for prompt, own in zip(prompts, made, strict=True):
        wanted = model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :].tolist()
        assert own == [token for token in wanted if token != 1]


def test_the_last_sequences_of_a_batch_go_on_alone_with_their_own_inputs():
    shapes, batches = generation.Shapes(layers=1, heads=1, length=32, head_size=1), []
    inputs = (*(Tensor(t.name, t.dtype, t.shape) for t in shapes.inputs), Tensor("ends", "int64", ("batch",)))
    outputs = Tensor("logits", "float32", ("batch", 32)), replace(inputs[2], name="present")
    interface = Interface(inputs, "batch", None, shapes.ranges, {}, False, outputs, state=generation.STATE)

    def count_to_the_end(feed):
        batches.append(len(last := feed["input_ids"][:, -1]))
        return {"logits": np.eye(32, dtype="f")[(last + 1) * (last < feed["ends"])], "present": feed["past"]}

    engine, ends = own_call.stand_in(replace(interface, task={"end": [0]}), count_to_the_end), [3, 20, 4, 9]
    made = Decoding(engine, rows=4, ends=np.array(ends)).generate([[1]] * 4, 15)
    assert made == [list(range(2, min(end, 16) + 1)) for end in ends]
    assert batches == [4] * 4 + [1] * (11 + 5)


def test_a_decoder_with_another_kind_of_cache_is_refused(project):
    saved(project, transformers.MambaForCausalLM)
    with pytest.raises(PipelineError, match=r"task: this is for decoders like GPT-2.*Mamba"):
        served(project)


def sentence_model(project, pooling=None, template=None, kind="BertModel", **options):
    _, tokenizer = saved(project, getattr(transformers, kind), **(MLP if kind == "BertModel" else GROUPED))
    folder = str(project.root / "models/net")
    tokenizer.chat_template = template
    tokenizer.padding_side = "right" if kind == "BertModel" else "left"
    tokenizer.save_pretrained(folder)
    layers = (
        modules.Transformer(folder),
        modules.Pooling(32, **pooling or {}),
        modules.Dense(32, 16),
        modules.Normalize(),
    )
    SentenceTransformer(modules=layers, device="cpu", **options).save(folder)
    return SentenceTransformer(folder, device="cpu")


PROMPTED = {"prompts": {"query": "1 2 3 "}, "default_prompt_name": "query"}
TEMPLATE = "{% for m in messages %}7 {{ m['content'] | trim }} 8 9 {% endfor %}"


@pytest.mark.engine_or_graph
def test_a_reranker_puts_its_pairs_into_its_chat_template(project):
    _, tokenizer = saved(project, transformers.Qwen2ForSequenceClassification, **GROUPED, num_labels=1, pad_token_id=0)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder := project.root / "models/net")
    pairs = [("the cat", text) for text in (*TEXTS, "dog " * 100)]
    project.write("pairs.tsv", "".join(f"{query}\t{passage}\n" for query, passage in pairs[:-1]))
    with served(project, "pairs.tsv") as task:
        assert "chat" in task.engines[0].manifest.task
        assert_close(task.predict(pairs), CrossEncoder(str(folder), device="cpu").predict(pairs))


@pytest.mark.engine_or_graph
@pytest.mark.parametrize(
    "options",
    [
        {**PROMPTED, "truncate_dim": 6},
        {**PROMPTED, "pooling": {"include_prompt": False}},
        {**PROMPTED, "template": TEMPLATE, "kind": "Qwen2Model", "pooling": {"pooling_mode": "lasttoken"}},
        pytest.param({"template": TEMPLATE}, marks=slow),
        *(
            pytest.param({**PROMPTED, "pooling": {"pooling_mode": mode, "include_prompt": False}}, marks=slow)
            for mode in ("cls", "max", "weightedmean", "mean_sqrt_len_tokens")
        ),
    ],
)
def test_an_embedding_is_what_encode_gives(project, options):
    source, texts = sentence_model(project, **options), ["cat", " dog " * 100, *TEXTS]
    with served(project) as task:
        assert_close(task.predict(texts), source.encode(texts))
    assert "truncate_dim" not in options or source.encode("cat").shape == (6,)


@pytest.mark.parametrize(
    ("file", "content", "kind"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SPLADE"),
        ("config_sentence_transformers.json", {"model_type": "ColBERT"}, "a vector for each token"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "a reranker"),
        ("modules.json", [{"type": "pylate.models.Dense.Dense"}], "a vector for each token"),
    ],
)
def test_a_model_with_no_dense_embedding_is_refused(project, file, content, kind):
    sentence_model(project)
    project.write(f"models/net/{file}", json.dumps(content))
    with pytest.raises(PipelineError, match=f"{kind}.*has no dense embedding"):
        served(project)


@pytest.mark.parametrize("broken", ["wrapper", "tokens", "decoder", "scores"])
def test_a_route_that_is_broken_on_purpose_is_caught(project, monkeypatch, broken):
    if broken == "decoder":
        saved(project, transformers.GPT2LMHeadModel, bos_token_id=0, eos_token_id=1)
        real = generation.Decoder.logits
        monkeypatch.setattr(generation.Decoder, "logits", lambda s, i, m, p, c: real(s, i, m, p.clamp(max=20), c))
    elif broken == "scores":
        saved(project, transformers.BertForSequenceClassification, num_labels=3, **MLP)
        monkeypatch.setitem(boxes.ACTIVATIONS, "softmax", boxes.ACTIVATIONS["sigmoid"])
    else:
        sentence_model(project, **PROMPTED)
        if broken == "wrapper":
            real = embedding.Embedding.forward
            monkeypatch.setattr(
                embedding.Embedding, "forward", lambda s, **t: {"embedding": 1.01 * real(s, **t)["embedding"]}
            )
        else:
            real = text.TextFormat.__init__
            monkeypatch.setattr(
                text.TextFormat, "__init__", lambda s, f, t, most, **own: real(s, f, t, most - 1, **own)
            )
    with pytest.raises(PipelineError, match=r"task: .*(would not answer as|differs at token 23)"):
        served(project)


@pytest.mark.engine_or_graph
@pytest.mark.parametrize("config", [{"num_labels": 3}, {"num_labels": 3, "problem_type": "multi_label_classification"}])
def test_a_text_gets_the_labels_of_the_pipeline(project, config):
    saved(project, transformers.BertForSequenceClassification, **MLP, **config)
    wanted = transformers.pipeline("text-classification", str(project.root / "models/net"))(TEXTS, top_k=None)
    with served(project) as task:
        assert task.predict(TEXTS) == [
            [{**each, "score": pytest.approx(each["score"], abs=2e-3)} for each in own] for own in wanted
        ]


@pytest.mark.engine_or_graph
def test_a_timm_model_gives_timms_own_prediction_from_init_on(project):
    torch.manual_seed(0)
    model, files = timm.create_model("test_resnet").eval(), photos(project)
    timm.models._hub.save_for_hf(model, project.root / "models/net", safe_serialization=True)
    init.run(project.root, str(project.root / "models/net"), data=project.root / "photos")
    entry = project.entry("net-fp16")
    assert (entry["status"], list(entry["outputs"])) == (GOOD, ["logits"])
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    wanted = model(torch.stack([prepare(Image.open(file)) for file in files])).detach()
    with tasks.load(project.engine_folder("net-fp16"), DEVICE) as task:
        assert_close(task(files)["logits"], wanted, 0.02)
        assert_close([own[0]["score"] for own in task.predict(files)], wanted.softmax(1).amax(1), 0.02)


@pytest.mark.engine_or_graph
def test_a_detector_gives_the_boxes_of_the_pipeline(project):
    torch.manual_seed(0)
    config = transformers.YolosConfig(
        **SIZES, **MLP, image_size=[32, 32], num_detection_tokens=5, num_labels=3, initializer_range=0.1
    )
    del config.vocab_size
    processor = transformers.YolosImageProcessor(size={"height": 32, "width": 32}, do_pad=False)
    for part in (transformers.YolosForObjectDetection(config), processor):
        part.save_pretrained(project.root / "models/net")
    files = photos(project)
    wanted = transformers.pipeline("object-detection", str(project.root / "models/net"))(str(files[2]), threshold=0.1)
    with served(project, "photos") as task:
        found = task.predict(files, threshold=0.1)[2]
    assert len(found) == len(wanted) > 0
    for own, other in zip(found, sorted(wanted, key=lambda each: -each["score"]), strict=True):
        assert own["label"] == other["label"] and np.allclose(own["box"], list(other["box"].values()), atol=1.1)
    settings = {"size": 32, "resize": "letterbox", "layout": "nchw", "scale": 1 / 255}
    with served(project, "photos", task="detection", images=settings) as task:
        centres, boxes = task(files[:1])["pred_boxes"][0], task.predict(files[:1], threshold=0)[0]
    tops = ((centres[:, 1] - centres[:, 3] / 2) * 32 - 5) * 61 / 22  # 90 by 61 pixels became 32 by 22, between bars
    assert np.allclose(sorted(each["box"][1] for each in boxes), np.sort(tops.clip(0, 61)), atol=0.01)


@pytest.mark.engine_or_graph
@pytest.mark.parametrize(
    "pinned", [{"language": "french", "task": "translate"}, {"forced_decoder_ids": [[1, 51], [2, 53]]}, {}]
)
def test_whisper_keeps_its_pinned_language_and_task(project, pinned):
    torch.manual_seed(0)
    layers = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 49}
    sizes = {"vocab_size": 55, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 24}
    config = transformers.WhisperConfig(**sizes, **layers, **ids, init_std=0.3, tie_word_embeddings=False)
    model, folder = transformers.WhisperForConditionalGeneration(config).eval(), project.root / "models/net"
    tokens = {"lang_to_id": {"<|en|>": 50, "<|fr|>": 51}, "task_to_id": {"transcribe": 52, "translate": 53}}
    own = {"no_timestamps_token_id": 54, "is_multilingual": True, "suppress_tokens": [0, 1, *range(49, 55)]}
    model.generation_config = transformers.GenerationConfig(**ids, **tokens, **own, **pinned)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(55)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    for part in (model, tokenizer, extractor):
        part.save_pretrained(folder)
    wave = np.sin(np.arange(9000) ** 1.5 / 300, dtype=np.float32) / 2
    soundfile.write(file := project.write("clips/a.wav", ""), wave, 16000, "FLOAT")
    project.single("torch", "models/net", task="speech-to-text", data="clips")
    project.update()
    features = extractor(wave, sampling_rate=16000, return_tensors="pt")["input_features"]
    with tasks.load(project.engine_folder(), DEVICE) as task:
        for language in (None, "en"):
            wanted = model.generate(features, max_new_tokens=10, language=language)[0, -10:]
            assert task.generate(file, 10, language).split() == tokenizer.decode(wanted).split()
        soundfile.write(long := project.root / "long.wav", np.concatenate([wave, np.zeros(2000), wave[::-1]]), 16000)
        texts = task.generate([file, long.read_bytes(), long], 10, "en")
        assert texts[0].split() == tokenizer.decode(wanted).split() and texts[1] == texts[2]
        assert len(texts[1].split()) > 10
    if not pinned:
        with tasks.load(pipeline.optimize(folder, [long], output_dir=project.root / "both").folder, DEVICE) as task:
            assert task.generate([file, long], 10, "en") == texts[:2]
        code = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; from pipeline import tasks; "
        code += f"print(tasks.load('both', {DEVICE!r}).generate({str(file)!r}, 10, 'en'))"
        assert shell(sys.executable, "-c", code, cwd=project.root).strip().endswith(texts[0].strip())


def test_a_letterbox_has_no_antialiasing_and_rounds_a_half_margin_down(tmp_path):
    stripes = np.zeros((27, 96, 3), np.uint8)
    stripes[:, 1::3] = 255
    Image.fromarray(stripes).save(tmp_path / "a.png")
    settings = {"size": 32, "resize": "letterbox", "layout": "nhwc", "dtype": "uint8"}
    column = images.load(tmp_path / "a.png", Images(**settings))[:, 5, 0].tolist()
    assert column == [114] * 11 + [255] * 9 + [114] * 12
    assert images.load(tmp_path / "a.png", Images(**settings, interpolation="bilinear"))[16, 5, 0] < 100


def test_a_file_that_is_not_in_the_hubs_cache_is_not_taken_for_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    found, repository = Pretrained("owner/net", "a" * 40), tmp_path / "models--owner--net"
    (repository / "snapshots" / found.revision).mkdir(parents=True)
    with pytest.raises(PipelineError, match=r"(?s)modules\.json of owner/net.*does not say whether"):
        found.file("modules.json")
    (absent := Path(repository, ".no_exist", found.revision)).mkdir(parents=True)
    (absent / "modules.json").touch()
    assert found.file("modules.json") is None


@slow
def test_the_list_of_a_models_files_says_offline_which_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns="config.json")
    found = Pretrained("distilbert/distilgpt2", Path(snapshot).name)
    assert found.file("modules.json") is None
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert found.file("modules.json") is None
    with pytest.raises(PipelineError, match="does not say whether"):
        found.file("merges.txt")
