"""Final answers against their libraries', the shapes that a hub model takes, and the measure of each task."""

import functools
import itertools
import json

import numpy as np
import onnx_ir as ir
import pytest
import soundfile
import tokenizers
import torch
import transformers
from PIL import Image
from support import DEVICE, assert_close

import pipeline
from integration.test_own_calls import MLP, photos, served
from integration.test_tasks import SIZES, TEXTS, WORDS, saved
from pipeline.checks import task_measures
from pipeline.checks.comparator import Comparator
from pipeline.config.model import DataSettings, SourceSettings
from pipeline.config.tolerances import Tolerances
from pipeline.data.store import OutputFacts, Reference
from pipeline.errors import InputError, PipelineError
from pipeline.graph import cpu, files
from pipeline.tasks import pretrained, sizes
from pipeline.tasks.processors import Pretrained

LABELS = dict(enumerate(["O", "B-PET", "I-PET", "I-PLACE"]))
PAIRS = [("the cat", text) for text in TEXTS]
LONG = " ".join(np.random.default_rng(0).choice(WORDS[2:], 70))
VISION = {key: size for key, size in SIZES.items() if key != "vocab_size"} | MLP | {"initializer_range": 0.1}


def bert(project, kind, **config):
    """It has tokens of its own around the texts, and marks the second of a pair."""
    model, tokenizer = saved(project, kind, **MLP, **config)
    words = tokenizer.backend_tokenizer
    words.post_processor = tokenizers.processors.BertProcessing(("38", WORDS.index("38")), ("39", WORDS.index("39")))
    names = {
        "pad_token": "[PAD]",
        "unk_token": "[UNK]",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
    }
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=24, **names)
    tokenizer.save_pretrained(project.root / "models/net")
    project.write("pairs.tsv", "".join(f"{question}\t{context}\n" for question, context in PAIRS))
    return model, tokenizer


def keep(project, *parts):
    for part in parts:
        part.save_pretrained(project.root / "models/net")


def detector(project):
    torch.manual_seed(0)
    model = transformers.YolosForObjectDetection(
        transformers.YolosConfig(
            **VISION | {"initializer_range": 0.25}, image_size=[32, 32], num_detection_tokens=5, num_labels=3
        )
    )
    with torch.no_grad():
        model.class_labels_classifier.layers[-1].bias[0] = 2  # so that boxes are kept
    keep(project, model, transformers.YolosImageProcessor(size={"height": 32, "width": 32}, do_pad=False))
    return photos(project)


def without_scores(answer):
    return [{key: value for key, value in each.items() if key != "score"} for each in answer]


@pytest.mark.engine_or_graph
def test_entities_are_those_of_the_pipeline_and_a_long_text_is_read_to_its_end(project):
    model, tokenizer = bert(project, transformers.BertForTokenClassification, id2label=LABELS)
    library = transformers.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="simple", device="cpu")
    texts = [*TEXTS, "the zébra sat", ""]
    with served(project) as task:
        *found, long = task.predict([*texts, LONG])
        assert task(TEXTS)["logits"].shape == (4, 13, 4)
    assert list(map(without_scores, found)) == [without_scores(library(text)) for text in texts]
    assert_close([each["score"] for each in found[2]], [each["score"] for each in library(TEXTS[2])])
    assert without_scores(long[:3]) == without_scores(library(LONG)[:3]) and long[-1]["start"] > 0.8 * len(LONG)
    assert all(one["end"] < other["start"] for one, other in itertools.pairwise(long))
    assert all(each["word"] == LONG[each["start"] : each["end"]] for each in long)


@pytest.mark.engine_or_graph
def test_entities_keep_their_first_letter_under_a_byte_level_tokenizer(project):
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(TEXTS * 2, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    merges = [tuple(pair) for pair in json.loads(words.to_str())["model"]["merges"]]
    tokenizer = transformers.RobertaTokenizer(vocab=words.get_vocab(), merges=merges, model_max_length=20)
    config = {"vocab_size": len(tokenizer), "id2label": LABELS}
    model, _ = saved(project, transformers.RobertaForTokenClassification, **MLP, **config)
    keep(project, tokenizer)
    library = transformers.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="simple", device="cpu")
    with served(project) as task:
        assert list(map(without_scores, task.predict(TEXTS))) == [without_scores(library(text)) for text in TEXTS]


TWO_SIDED = {"eos_token_id": WORDS.index("39"), "pad_token_id": 0, "decoder_start_token_id": 0}
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}


@pytest.mark.engine_or_graph
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("Bart", {**TWO_SIDED, **BART, "init_std": 0.15}),
        ("T5", {**TWO_SIDED, "num_layers": 1, "num_decoder_layers": 1, "d_kv": 8, "d_ff": 64}),
        ("GPT2", {}),
    ],
)
def test_a_classifier_that_reads_the_last_token_takes_any_texts_together(project, kind, config):
    kind = getattr(transformers, f"{kind}ForSequenceClassification")
    model, tokenizer = bert(project, kind, num_labels=3, **config)
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    keep(project, tokenizer)
    samples = [*TEXTS, PAIRS[0], "the 39 cat"]  # the last two have a second end token
    with served(project, precision="fp16") as task:
        got = task(samples)["logits"]
    alone = [tokenizer(*[own] if isinstance(own, str) else own, return_tensors="pt") for own in samples]
    assert_close(got, torch.cat([model(**own).logits for own in alone]).detach().numpy(), 0.02)


@pytest.mark.engine_or_graph
def test_a_classifier_of_sounds_takes_a_mask(project):
    config = {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
    model, _ = saved(project, transformers.HubertForSequenceClassification, **MLP, **config, num_labels=3)
    keep(project, extractor := transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True))
    wave = np.random.default_rng(0).uniform(-0.5, 0.5, 8000).astype(np.float32)
    soundfile.write(file := project.write("sounds/noise.wav", ""), wave, 16000, "FLOAT")
    with served(project, "sounds", dims={"input_values_1": {"min": 1600, "max": 16000}}) as task:
        (answer,) = task.predict([file])
    wanted = model(**extractor(wave, sampling_rate=16000, return_tensors="pt")).logits.softmax(-1)[0]
    assert_close([each["score"] for each in answer], sorted(wanted.tolist(), reverse=True))


def test_a_processor_that_refuses_the_thinnest_photos_still_gives_a_range(project):
    keep(project, transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 112}))
    limits = sizes.of_images(Pretrained(str(project.root / "models/net")))["limits"]
    assert [(own.min, own.max) for own in limits.values()] == [(16, 112)] * 2


@pytest.mark.parametrize(
    ("words", "tokens", "most"), [(30_522, 512, 8), (250_002, 512, 2), (250_002, 128, 8), (250_002, 2048, 1)]
)
def test_a_large_vocabulary_lowers_the_max_batch_of_a_language_model(project, words, tokens, most):
    _, tokenizer = saved(project, transformers.BertForMaskedLM, **MLP)
    tokenizer.model_max_length = tokens
    config = transformers.BertConfig(
        vocab_size=words, max_position_embeddings=tokens, architectures=["BertForMaskedLM"]
    )
    keep(project, tokenizer, config)
    data = DataSettings(data=str(project.write("texts.txt", TEXTS[0])))
    limits = pretrained.dataset(SourceSettings(framework="torch", source=str(project.root / "models/net")), data).limits
    assert (limits["batch"].max, limits["sequence"].max) == (most, tokens)


def test_positions_that_start_after_the_padding_token_lower_the_limit(project):
    saved(project, transformers.RobertaForSequenceClassification, **MLP, pad_token_id=0)
    with served(project) as task:
        assert task.engines[0].manifest.dims["sequence"].max == 23 and task.predict([LONG])


@pytest.mark.engine_or_graph
def test_an_answer_is_the_best_span_of_all_windows(project):
    model, tokenizer = bert(project, transformers.BertForQuestionAnswering)

    def spans(question, context):
        words = context.split()
        for first in range(0, max(1, len(words) - 9), 10):  # 19 words fit beside the question, and 9 are shared
            found = model(**tokenizer(question, " ".join(own := words[first : first + 19]), return_tensors="pt"))
            for start, end in itertools.combinations_with_replacement(range(len(own)), 2):
                yield (found.start_logits[0, 4 + start] + found.end_logits[0, 4 + end]).item(), own[start : end + 1]

    pairs = [*PAIRS, ("a dog", LONG), ("a cat", LONG[::-1].replace("dna", "and"))]
    with served(project, "pairs.tsv") as task:
        assert task.engines[0].manifest.dims["sequence"].max == 24
        found = task.predict(pairs)
        assert task.predict([("the cat", "")]) == [{"answer": "", "score": 0, "start": 0, "end": 0}]
        assert task.predict([(LONG, "cat")])[0]["answer"] == "cat"
        with pytest.raises(InputError, match=r"Pass each as \(question, context\)"):
            task.predict(["the cat"])
    for (question, context), own in zip(pairs, found, strict=True):
        assert own["answer"] == " ".join(max(spans(question, context))[1]) == context[own["start"] : own["end"]]
        assert 0 < own["score"] < 1


@pytest.mark.engine_or_graph
def test_a_backbone_gives_its_pooled_output_for_a_batch_of_images(project):
    torch.manual_seed(0)
    model = transformers.Dinov2Model(transformers.Dinov2Config(**VISION, image_size=16, patch_size=8)).eval()
    keep(project, model, processor := transformers.ViTImageProcessor(size={"height": 16, "width": 16}))
    given = photos(project)
    with served(project, "photos") as task, torch.no_grad():
        manifest = task.engines[0].manifest
        assert ([t.name for t in manifest.outputs], manifest.dims["batch"].max) == (["embedding"], 32)
        assert_close(
            task.predict(given), model(**processor(list(map(Image.open, given)), return_tensors="pt"))[1], 0.01
        )
    with served(project, "photos", outputs=["embedding", "last_hidden_state"]) as task:
        assert task(given)["last_hidden_state"].shape == (3, 5, 32)


@pytest.mark.engine_or_graph
def test_a_detector_takes_every_size_of_its_processor_and_gives_no_hidden_states(project):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 32))}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, num_labels=3, **sizes)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 160})
    keep(project, transformers.DetrForObjectDetection(config), processor)
    photos(project)
    Image.new("RGB", (50, 120), "teal").save(portrait := project.root / "portrait.png")
    with served(project, "photos") as task:
        assert [tensor.name for tensor in task.engines[0].manifest.outputs] == ["logits", "pred_boxes"]
        assert len(task.predict([portrait], threshold=0)[0]) == 5


@pytest.mark.engine_or_graph
def test_a_missing_weight_is_refused_only_if_an_output_needs_it(project):
    torch.manual_seed(0)
    layers = {"conv_dim": [16, 16], "conv_stride": [10, 8], "conv_kernel": [20, 8], "num_conv_pos_embeddings": 4}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, **MLP, **layers)).eval()
    keep(project, extractor := transformers.Wav2Vec2FeatureExtractor(sampling_rate=2000))
    waves = [np.random.default_rng(0).normal(0, 0.1, size).astype(np.float32) for size in (2000, 7001)]
    for name, wave in zip(("sample.wav", "longer.wav"), waves, strict=True):
        soundfile.write(project.root / name, wave, 2000, "FLOAT")

    def save_without(ending):
        kept = {name: tensor for name, tensor in model.state_dict().items() if not name.endswith(ending)}
        assert len(kept) < len(model.state_dict())
        model.save_pretrained(project.root / "models/net", state_dict=kept)

    save_without("lm_head.bias")
    with pytest.raises(PipelineError, match=r"source: it lacks 1 weights that its outputs need.*lm_head.bias"):
        served(project, "sample.wav")
    save_without("masked_spec_embed")
    result = pipeline.optimize(project.root / "models/net", project.root / "sample.wav")
    feed = extractor(waves[1], sampling_rate=2000, return_tensors="pt")
    with result.load(DEVICE) as engine, torch.no_grad():
        assert_close(engine({"input_values": feed["input_values"].numpy()})["logits"], model(**feed).logits, 0.01)


def lost_class(outputs):
    name = next(iter(outputs))
    return outputs | {name: np.concatenate([outputs[name][..., :1] * 0 - 9, outputs[name][..., 1:]], axis=-1)}


def shifted_tokens(run, mask, shift, feed):
    shifts = np.where(feed["attention_mask"] == mask, np.float32(shift), 0)
    return {name: (logits.T + shifts.T).T for name, logits in run(feed).items()}


def shifted_boxes(outputs):
    return outputs | {"pred_boxes": outputs["pred_boxes"] + np.float32([0.02, 0, 0, 0])}


@pytest.mark.parametrize(
    ("task", "kind", "config", "data"),
    [
        ("classification", "BertForSequenceClassification", {"num_labels": 3}, "texts.txt"),
        ("reranking", "BertForSequenceClassification", {"num_labels": 1}, "pairs.tsv"),
        ("token-classification", "BertForTokenClassification", {"id2label": LABELS}, "texts.txt"),
        ("question-answering", "BertForQuestionAnswering", {}, "pairs.tsv"),
        ("embedding", "BertModel", {}, "texts.txt"),
        ("detection", None, {}, "photos"),
    ],
)
def test_the_default_measure_of_each_task_fails_a_little_damage(project, task, kind, config, data):
    bert(project, getattr(transformers, kind), **config) if kind else detector(project)
    project.single("torch", "models/net", task=task, data=data)
    project.update("simplify")
    comparator = Comparator(Reference(project.root / "artifacts/reference/m"), Tolerances().with_defaults("fp16"))
    run = cpu.faithful_runner(graph := project.root / "artifacts/simplify/m/model.onnx")
    assert not comparator(run).problems
    for damage in (lost_class, *[shifted_boxes] * (task == "detection")):
        assert comparator(lambda feed, damage=damage: damage(run(feed))).problems
    if task in ("token-classification", "question-answering"):
        for mask, shift, fails in ((0, 9, False), (0, np.nan, True), (1, 9, True)):
            assert bool(comparator(functools.partial(shifted_tokens, run, mask, shift)).problems) == fails
    model = files.load(graph)
    layer = next(v for v in model.graph.initializers.values() if v.const_value.shape.numpy() == (64, 32))
    layer.const_value = ir.tensor(layer.const_value.numpy() * np.float32(1.25), name=layer.name)
    assert "error" in comparator(cpu.Runner(model)).failed_checks


@pytest.mark.parametrize(
    ("want", "got", "fails"),
    [
        ([0.1, -0.1], [0.12, -0.12], False),  # a fifth of their size, and one point of probability
        ([0.1, -0.1], [0.16, -0.16], True),
        ([9, -9], [8, -8], True),  # as sure as before
    ],
)
def test_logits_near_zero_are_held_to_their_probabilities(want, got, fails):
    task, facts = {"name": "classification", "activation": "softmax"}, {"logits": OutputFacts(0, 4.0)}
    found = task_measures.of(task, {"logits": np.float32([got])}, {"logits": np.float32([want])}, facts)
    assert (found["logits"].error > 0.02) == fails


@pytest.mark.parametrize(("query", "fails"), [(0, True), (4, False)])
def test_only_a_box_that_is_kept_must_stay_in_place(query, fails):
    logits = np.float32([[[5, 0], *[[0, 5]] * 4]])
    want = {"logits": logits, "pred_boxes": np.float32([[[0.1 * n + 0.2, 0.5, 0.2, 0.2] for n in range(5)]])}
    got = {name: array.copy() for name, array in want.items()}
    got["pred_boxes"][0, query, 1] += 0.01
    assert (task_measures.of({"name": "detection", "labels": ["cat"]}, got, want, {})["logits"].error > 0.02) == fails
