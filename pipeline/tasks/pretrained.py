"""A model of Transformers as it is, which is all that `task: classification` needs. The other tasks build on this."""

from __future__ import annotations

import copy
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.config.task_kinds import ONLY_PAIRS
from pipeline.console import warn
from pipeline.data import folders, images, raw
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.infer_signature import DEFAULT_MAX_BATCH
from pipeline.data.interface import BATCH, Declared, Interface
from pipeline.errors import BadSetting, PipelineError
from pipeline.runtime.manifest import Range
from pipeline.tasks import answers, audio, image_settings, last_token, own_call, routes, sizes, text
from pipeline.tasks.processors import Pretrained

SEQUENCE = "sequence"
IMAGE_BATCHES = {BATCH: Range(1, (1, DEFAULT_MAX_BATCH), DEFAULT_MAX_BATCH)}
_MOST_TOKENS = 16384  # in the largest batch, which the source model must run on the CPU
_MOST_TEXTS, _SHORTEST_TUNED = 64, 16
_TEXTS_A_FEED = 8
_MOST_SCORED_TOKENS, _MOST_WORD_SCORES = 4096, 2**28  # in a batch whose tokens each score the whole vocabulary
_WITH_WORD_SCORES = ("ForMaskedLM", "ForCausalLM", "LMHeadModel", "ForPreTraining")
_MOST_PIXELS = DEFAULT_MAX_BATCH * 256 * 256  # in a batch of images that are not for classifying
_BY_CLASS = {
    "ForTokenClassification": "token-classification",
    "Classification": "classification",
    "ClassificationWithTeacher": "classification",
    "ObjectDetection": "detection",
    "WhisperForConditionalGeneration": "speech-to-text",
}
Model = tuple[Any, list[Declared] | None]  # a torch.nn.Module, and its inputs where they are known


def saved_class(found: Pretrained) -> str:
    if found.is_timm and not found.config.architectures:
        return "TimmWrapperForImageClassification" if found.config.num_labels else "TimmWrapperModel"
    return str((found.config.architectures or ["AutoModel"])[0])


def _holds_pairs(data: DataSettings) -> bool:
    try:
        return bool(raw.texts_of(data, ONLY_PAIRS[0], 1))
    except PipelineError:
        return False


def pools_images(found: Pretrained) -> bool:
    """Whether the model is a backbone for images, with a `pooler_output`."""
    kind = getattr(found.library, saved_class(found), None)
    if getattr(kind, "main_input_name", None) != "pixel_values" or found.file("modules.json"):
        return False
    returned = inspect.signature(kind.forward).return_annotation  # type: ignore[union-attr]
    return any("pooler_output" in getattr(own, "__dataclass_fields__", ()) for own in (returned, *get_args(returned)))


def pick_task(found: Pretrained, data: DataSettings) -> str | None:
    kind = saved_class(found)
    if kind.endswith("ForSequenceClassification") and found.config.num_labels == 1 and _holds_pairs(data):
        return "reranking"
    if kind.endswith("ForQuestionAnswering") and _holds_pairs(data):
        return "question-answering"
    task = next((task for ending, task in _BY_CLASS.items() if kind.endswith(ending)), None)
    if not task and (found.file("modules.json") or "ColBERT" in kind or pools_images(found)):
        return "embedding"
    return task or ("generation" if kind.endswith(("ForCausalLM", "LMHeadModel")) else None)


def arguments(settings: SourceSettings) -> dict[str, Any]:
    if not isinstance(settings.args, dict):
        raise BadSetting(("args",), "a hub model takes named arguments, which go to from_pretrained.")
    return settings.args


def weights(settings: SourceSettings) -> Any:
    """Load the class that the model was saved as. Weights that its files lack are NaN, so that any use of one shows."""
    found, named = Pretrained.of(settings), arguments(settings)
    kind = saved_class(found)
    if found.is_timm and found.config.model_args:  # Transformers passes this itself, and timm takes it only once
        named = {"model_args": {k: v for k, v in found.config.model_args.items() if k != "num_classes"}, **named}
    with found.loading():
        module, report = getattr(found.library, kind).from_pretrained(
            found.location, revision=found.revision, output_loading_info=True, **named
        )
    for name, tensor in module.state_dict().items():
        if name in report["missing_keys"] and tensor.is_floating_point():
            tensor.fill_(math.nan)
    return module


def model(settings: SourceSettings) -> Model:
    module, found = weights(settings), Pretrained.of(settings)
    if not (settings.task or settings.outputs) and getattr(module, "pooler", None) and found.file("modules.json"):
        warn(
            f"{found.location} is an embedding model, and `pooler_output` is not its embedding. Set `task: embedding`."
        )
    if not settings.task or module.main_input_name != "input_ids":
        return module, None
    if settings.task in ("classification", "reranking") and set(settings.outputs or ()) <= {"logits"}:
        module = last_token.for_any_batch(module)
    return module, text_inputs(found.tokenizer)


def text_inputs(tokenizer: Any) -> list[Declared]:
    return [Declared(name, "int64", (BATCH, SEQUENCE)) for name in tokenizer.model_input_names]


def max_length(settings: SourceSettings, *limits: int | None, usual: int | None = None) -> int:
    """Return the setting, or else the least of the model's limits and of a usual length."""
    own = min(filter(None, limits))
    if (settings.max_length or 0) > own:
        raise BadSetting(("max_length",), f"the model takes at most {own} tokens. Lower this.")
    return settings.max_length or min(own, usual or own)


def described(settings: SourceSettings, **facts: Any) -> dict[str, Any]:
    """Return the manifest's `task`."""
    return {"name": settings.task, "location": Pretrained.of(settings).location, "revision": settings.revision, **facts}


def pipeline_of(settings: SourceSettings, kind: str, part: str, on_gpu: bool) -> Any:
    """Given a name, a pipeline would choose a class by itself, and might draw its head at random."""
    found, module = Pretrained.of(settings), own_call.placed(weights(settings), on_gpu)
    # Given the name of a feature extractor, a pipeline would also look for the model's.
    processor = found.of_audio if part == "feature_extractor" else found.location
    named = {part: processor, "revision": found.revision, "trust_remote_code": False}
    return found.library.pipeline(kind, module, device=module.device, **named)


def library_call(settings: SourceSettings, interface: Interface, on_gpu: bool) -> own_call.LibraryCall:
    """On the CPU, samples go one by one, as a long text would make the others slow."""
    found, takes_images = Pretrained.of(settings), routes.takes_images(interface.inputs)
    options: dict[str, Any] = {"batch_size": own_call.BATCH if on_gpu and len(interface.ranges) < 3 else 1}
    if "max_length" in interface.task:
        kind, part = "text-classification", "tokenizer"
        options |= {"top_k": None, "truncation": True, "max_length": interface.task["max_length"]}
    elif not takes_images:
        kind, part, options = "audio-classification", "feature_extractor", {"top_k": None}
    elif settings.task == "detection":
        kind, part = "object-detection", "image_processor"
        options = {} if on_gpu else {"threshold": own_call.LEAST_SCORE}
    else:
        kind, part = "image-classification", "image_processor"
        options |= {"top_k": min(answers.TOP_K, len(interface.task["labels"]))}
    pipeline = pipeline_of(settings, kind, part, on_gpu)
    if part == "tokenizer" and not (last_token.takes_any_batch(pipeline.model) and pipeline.tokenizer.pad_token):
        options["batch_size"] = 1

    def given(sample: Any) -> Any:
        if isinstance(sample, Path):
            return images.opened(sample, "RGB") if takes_images else audio.sound(sample, found.of_audio.sampling_rate)
        return sample if isinstance(sample, str) else {"text": sample[0], "text_pair": sample[1]}

    def call(samples: Sequence[Any]) -> list[Any]:
        results = list(pipeline(list(map(given, samples)), **options))
        for each in (each for answer in results for each in answer if "box" in each):
            each["box"] = list(each["box"].values())
        return results

    return own_call.LibraryCall(f"the {kind} pipeline of Transformers", call)


def files_of(settings: DataSettings, kind: str) -> list[Path]:
    if (found := folders.for_a_processor(settings)) is None or found[0] != kind:
        raise BadSetting(("data",), f"this task is validated on {kind}. Give such a file, or a folder of them.")
    return found[1]


def dataset(
    source: SourceSettings,
    settings: DataSettings,
    found: Pretrained | None = None,
    own_limit: int | None = None,
    facts: Mapping[str, Any] | None = None,
) -> Dataset:
    """Samples that are arrays already are read as they are."""
    found, (kind, files) = found or Pretrained.of(source), folders.for_a_processor(settings) or (None, [])
    has_labels = source.task in ("classification", "token-classification", "detection")
    task = described(source, **(answers.facts_of(found.config) if has_labels else {}))
    if kind in ("images", "audio"):
        if not (found.is_timm or any(map(found.file, ("preprocessor_config.json", "processor_config.json")))):
            problem = f"it holds {kind}, such as {files[0]}, and {found.location} has no processor for that."
            raise BadSetting(("data",), f"{problem} For a text model, give only .txt files.")
        if kind == "audio":
            own = {} if source.inputs else sizes.of_audio(found)
            feeds = lambda: (Feed(str(file), found.features(file)) for file in files)  # noqa: E731
            return Dataset(settings, None, feeds, task=task, processor=found.of_audio, **own)
        return _of_images(source, settings, found, files, task)
    if not hasattr(found.config, "vocab_size"):
        return Dataset(settings, task=task, limits=IMAGE_BATCHES if settings.images else {})
    limit = found.tokenizer.model_max_length
    longest = max_length(source, own_limit, limit, _positions(found, limit), usual=_MOST_TOKENS // 2)
    task |= {"max_length": longest, **text.facts_of(found.tokenizer), **(facts or {})}
    form = text.TextFormat(found, task, longest)

    def read() -> Iterator[Feed]:
        samples = raw.read_texts(files, source.task)
        while some := list(itertools.islice(samples, _TEXTS_A_FEED if form.has_padding else 1)):
            yield Feed(str(settings.data), form.feed(some))

    shortest = min(longest, max(1, found.tokenizer.num_special_tokens_to_add()))
    shortest = int(form.tokens(["a"]).lengths[0]) if task.keys() & {"prompt", "chat"} else shortest
    limits, inputs = _text_ranges(shortest, longest), text_inputs(found.tokenizer) if files else None
    if not source.task and saved_class(found).endswith(_WITH_WORD_SCORES):
        tokens = min(_MOST_SCORED_TOKENS, _MOST_WORD_SCORES // found.config.vocab_size)
        limits[BATCH] = Range(1, (1,), max(1, min(DEFAULT_MAX_BATCH, tokens // longest)))
    return Dataset(settings, None, read if files else None, limits, task, found.tokenizer, inputs=inputs)


def _positions(found: Pretrained, tokenizer_limit: int) -> int:
    """Return how many tokens have a position, or 0 for all. RoBERTa and its kin count from after the padding id."""
    import torch

    count = max(getattr(found.config, "max_position_embeddings", None) or 0, 0)  # XLNet has -1 for no limit
    if not count or tokenizer_limit < count or type(found.config) not in found.library.MODEL_MAPPING:
        return count
    with torch.device("meta"):
        layers = found.library.AutoModel.from_config(copy.deepcopy(found.config)).named_modules()
    tables = (layer for name, layer in layers if name.endswith("position_embeddings"))
    unused = [own + 1 for table in tables if (own := getattr(table, "padding_idx", None)) is not None]
    return int(count - max(unused, default=0))


def _text_ranges(shortest: int, longest: int) -> dict[str, Range]:
    """Tune lengths that double, each for a single text and for throughput."""
    fitting = max(1, _MOST_TOKENS // longest)
    most = _MOST_TEXTS if fitting >= _MOST_TEXTS else min(DEFAULT_MAX_BATCH, fitting)
    lengths = {min(max(_SHORTEST_TUNED << n, shortest), longest) for n in range(longest.bit_length())}
    return {
        BATCH: Range(1, tuple(sorted({1, most})), most),
        SEQUENCE: Range(shortest, tuple(sorted(lengths)), longest),
    }


def _of_images(
    source: SourceSettings, settings: DataSettings, found: Pretrained, files: list[Path], task: dict[str, Any]
) -> Dataset:
    """Where settings give the processor's very pixels, serving needs only those, and can use the GPU."""
    processor, same = found.config if found.is_timm else found.of_images, image_settings.of(found)

    def read() -> Iterator[Feed]:
        if same:
            return (Feed(f"the images in {settings.data}", {"pixel_values": b}) for b in images.batches(files, same))
        return (Feed(str(file), found.pixels(images.opened(file, "RGB"))) for file in files)

    own = {"limits": {}} if same or source.inputs else sizes.of_images(found)
    if source.task == "classification":
        own["limits"] |= IMAGE_BATCHES
    elif not own["limits"]:  # images of several sizes cannot share a batch
        pixels = math.prod(same.size) if same else _MOST_PIXELS
        most = 1 if source.task == "detection" else max(1, min(DEFAULT_MAX_BATCH, _MOST_PIXELS // pixels))
        own["limits"][BATCH] = Range(1, tuple(sorted({1, most})), most)
    return Dataset(settings, None, read, task=task, processor=processor, images=same, **own)
