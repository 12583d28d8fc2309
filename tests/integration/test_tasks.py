"""Tasks on small models of Transformers with random weights. test_examples.py has the pretrained ones."""

import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import DEVICE, GOOD, assert_close, shell

from pipeline import tasks
from pipeline.api import request
from pipeline.checks import failures
from pipeline.checks.findings import Findings
from pipeline.cli import init
from pipeline.config.build import BuildSettings
from pipeline.data.ranges import opt_points
from pipeline.data.store import Reference
from pipeline.errors import EngineError, PipelineError
from pipeline.paths.build_spec import BuildSpec
from pipeline.runtime import InputError
from pipeline.tasks import generation, text

NEAR_TIE = 0.01  # of the logits' spread: about twice the error of fp16 here
TEXTS = ["the cat sat on the mat", "a dog", "on a mat the dog and the cat sat and sat", "cat and dog"]
WORDS = ["[PAD]", "[UNK]", *sorted({word for text in TEXTS for word in text.split()}), *map(str, range(40))]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def saved(project, kind, **config):
    torch.manual_seed(0)
    model = kind(
        kind.config_class(**{**SIZES, "max_position_embeddings": 24, "initializer_range": 0.15, **config})
    ).eval()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    for part in (model, tokenizer):
        part.save_pretrained(project.root / "models/net")
    project.write("texts.txt", "").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(TEXTS).encode())
    return model, tokenizer


def built(project, task, data="texts.txt"):
    """As `trt-pipeline init --from models/net --data texts.txt` sets it up."""
    init.run(project.root, str(project.root / "models/net"), data=project.root / data)
    assert f"task: {task}\n" in project.params.read_text()
    assert f"deps: [models, {data}]" in (project.root / "dvc.yaml").read_text()
    entry = project.entry("net-fp16")
    assert (entry["status"], entry["warnings"]) == (GOOD, []), entry["reason"]
    return project.engine_folder("net-fp16")


@pytest.mark.engine_or_graph
def test_an_embedding_has_the_models_own_pooling_and_takes_any_length(project, loadable, run):
    saved(project, transformers.BertModel, intermediate_size=64)
    layers = (
        modules.Transformer(str(project.root / "models/net"), do_lower_case=True),
        modules.Pooling(32, "mean"),
        modules.Normalize(),
    )
    (source := SentenceTransformer(modules=layers, device="cpu")).save(str(project.root / "models/net"))
    folder, texts = built(project, "embedding"), ["cat", "The Cat", "dog " * 100, *TEXTS * 10]
    with tasks.load(folder) as embed:
        assert (embed(texts)["embedding"] * source.encode(texts)).sum(axis=1).min() > 0.999
        with pytest.raises(InputError, match="Pass a list"):
            embed("cat")
    result = run("infer", folder, "--text", "cat", "a dog", "--seconds", 0.01, "--json")
    assert_close(result["outputs"]["embedding"]["first"], source.encode("cat")[:8], 0.02)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (transformers.GPT2LMHeadModel, {}),
        (transformers.LlamaForCausalLM, {"intermediate_size": 64, "num_key_value_heads": 2}),
    ],
)
@pytest.mark.engine_or_graph
def test_generation_gives_the_greedy_text_of_transformers(project, loadable, run, kind, config):
    model, tokenizer = saved(project, kind, bos_token_id=0, eos_token_id=1, **config)
    folder, texts = built(project, "generation"), []
    with tasks.load(folder) as task:
        for prompt in ("the dog", "cat"):
            given = tokenizer(prompt, return_tensors="pt")
            made = model.generate(**given, max_new_tokens=10, return_dict_in_generate=True, output_logits=True)
            ties = [-own[0].topk(2).values.diff() < NEAR_TIE * own.std() for own in made.logits]
            clear = made.sequences[0, given["input_ids"].shape[1] :][: [*ties, True].index(True)]
            texts.append(task.generate(prompt, max_new_tokens=10))
            wanted = tokenizer.decode(clear, skip_special_tokens=True).split()
            assert texts[-1].split()[: len(wanted) if any(ties) else None] == wanted and len(wanted) > 2
        kept = [node["name"] for node in project.metrics["engines"]["net-fp16"]["fp32_nodes"]]
        assert any("Cos" in name for name in kept) == (kind is transformers.LlamaForCausalLM)
        assert len(task.generate("cat " * 24).split()) <= 1
        with pytest.raises(InputError, match="The prompt has 25 tokens, and the engine takes 1 to 24"):
            task.generate("cat " * 25)
    assert run("infer", folder, "--text", "the dog", "cat", "--maxNewTokens", 10, "--json")["texts"] == texts
    code = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; from pipeline import tasks; "
    code += f"print(tasks.load({str(folder)!r}, {DEVICE!r}).generate('cat', 10))"
    assert shell(sys.executable, "-c", code, cwd=project.root).strip().endswith(texts[1].strip())
    (folder / "processor/tokenizer.json").unlink()
    with pytest.raises(EngineError, match=r"tokenizer\.json is missing"):
        tasks.load(folder)


def test_a_tokenizer_that_tidies_its_text_is_left_to_transformers():
    vocabulary = {word: n for n, word in enumerate(["[UNK]", ".", "a"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for tidies in (False, True):
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, clean_up_tokenization_spaces=tidies)
        assert text.writes_plainly(tokenizer) == (tokenizer.decode([2, 1]) == "a .") != tidies


def test_max_samples_counts_prompts_and_the_last_fills_the_cache(project):
    saved(project, transformers.GPT2LMHeadModel, bos_token_id=0, eos_token_id=1)
    project.single("torch", source="models/net", task="generation", data="texts.txt", max_samples=2)
    project.update()
    steps = [inputs for inputs, _ in Reference(project.root / "artifacts/reference/m").steps()]
    assert sum("past" in step for step in steps) == 2
    assert steps[-1]["position"] == 23


def test_repair_builds_only_the_profiles_of_a_sequence_that_has_failed(project):
    saved(project, transformers.GPT2LMHeadModel, bos_token_id=0, eos_token_id=1, max_position_embeddings=128)
    project.single("torch", source="models/net", task="generation", data="texts.txt")
    project.update("reference")
    reference = Reference(project.root / "artifacts/reference/m")
    whole = BuildSpec("e", "fp16", BuildSettings(), reference.interface, reference.ranges)
    points = failures.points(failures.worst(reference, Findings(failed_steps={3: 1.2})))
    assert points == [{"batch": 1, "tokens": count, "cache": 64} for count in (32, 1, 1, 1)]
    assert len(opt_points(whole.ranges)) == 8 and opt_points(whole.around(*points).ranges) == points[1::-1]
    assert opt_points(whole.around(points[0] | {"tokens": 5}).ranges) == opt_points(whole.ranges)[-1:]


def test_the_ends_of_a_decoders_range_hold_text_and_a_cache_that_fits_its_position(project):
    saved(project, transformers.GPT2LMHeadModel, bos_token_id=0, eos_token_id=1, max_position_embeddings=128)
    project.single("torch", source="models/net", task="generation", data="texts.txt")
    project.update("reference")
    ends = [own.inputs for own in Reference(project.root / "artifacts/reference/m").batches() if own.role != "samples"]
    for step in ends:
        (_, tokens), cache = step["input_ids"].shape, step["past"].shape[-2]
        is_filled = step["past"].any(axis=(0, 1, 3, 5))
        assert np.array_equal(is_filled, np.arange(cache) >= cache - step["position"][:, None])
        assert step["input_ids"][0, 0] == WORDS.index("the") and step["position"].max() + tokens <= cache
    assert any(step["position"].any() for step in ends)


def test_a_text_model_names_a_task_or_samples_that_it_cannot_take(project):
    saved(project, transformers.BertModel, intermediate_size=64)
    project.write("notes/a.txt", "a dog")
    Image.new("RGB", (4, 4)).save(project.root / "notes/logo.png")
    project.write("texts.doc", "a dog")
    for settings, message in (
        ({"task": "generation", "data": "texts.txt"}, "task: .* BertModel does not generate text"),
        ({"data": "notes"}, "data: it holds images, such as notes/logo.png"),
        ({"data": "texts.doc"}, r"\.txt, with a sample on each line"),
    ):
        project.single("torch", source="models/net", **settings)
        with pytest.raises(PipelineError, match=message):
            project.update()


@pytest.mark.engine_or_graph
def test_images_go_through_the_models_own_processor(project, loadable):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, intermediate_size=64, num_labels=5, **SIZES)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    for part in (model, processor):
        part.save_pretrained(project.root / "models/net")
    files = [project.write(f"photos/{number}.png", "") for number in range(4)]
    for number, file in enumerate(files):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (9 + number, 12, 3), np.uint8)).save(file)
    with tasks.load(built(project, "classification", "photos")) as classify, torch.no_grad():
        want = model(**processor(list(map(Image.open, files)), return_tensors="pt")).logits
        assert classify.engines[0].manifest.dims["batch"].max == 32
        assert_close(classify(files)["logits"], want, 0.02)
    project.write("photos/4.heic", "")
    assert "1 files in photos are left out (.heic)" in project.entry("net-fp16")["warnings"][0]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("a dog".encode("utf-16"), {}, "texts.txt is not UTF-8 text"),
        (b"\n \n", {}, "texts.txt has no text"),
        (b"a dog", {"max_length": 25}, "max_length: the model takes at most 24 tokens"),
        (b"a dog", {"task": "speech-to-text"}, "this is for Whisper, and the model is gpt2"),
        (b"a dog", {"source": "texts.txt"}, "this needs a model of Transformers"),
    ],
)
def test_a_task_that_cannot_work_says_why(project, content, settings, message):
    saved(project, transformers.GPT2LMHeadModel)
    (project.root / "texts.txt").write_bytes(content)
    project.single("torch", **{"source": "models/net", "task": "generation", "data": "texts.txt", **settings})
    with pytest.raises(PipelineError, match=message):
        project.update()


def test_init_refuses_a_wrong_address_or_missing_samples_and_writes_nothing(project, run):
    saved(project, transformers.GPT2LMHeadModel)
    assert "Write it as hf://owner/name" in run("init", "new", "--from", "hf://gpt2", code=1)
    assert "Add --data" in run("init", "new", "--from", project.root / "models/net", code=1)
    assert "none.txt does not exist" in run("init", "new", "--from", "hf://a/b", "--data", "none.txt", code=1)
    assert not (project.root.parent / "new").exists()


def test_another_frameworks_folder_may_have_a_config_too(project):
    for name in ("config.json", "saved_model.pb"):
        project.write(f"net/{name}", "{}")
    assert request.of_address(str(project.root / "net"), {}) == {"framework": "tensorflow"}


@pytest.mark.parametrize("cap", [None, 0.5])
def test_logits_are_centred_only_where_that_changes_no_probability(cap):
    torch.manual_seed(0)
    own = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": cap}
    model, tokens = (
        transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**SIZES, **own)).eval(),
        torch.arange(9)[None],
    )
    torch.nn.init.normal_(model.lm_head.weight, mean=0.2, std=0.1)
    before = model(tokens).logits.detach()
    generation.centre_logits(model)
    assert_close(model(tokens).logits.detach(), before if cap else before - before.mean(-1, keepdim=True), 1e-4)
