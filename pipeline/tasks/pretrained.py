"""A model of Transformers as it is, which is all that `task: classification` needs. The other tasks build on this."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.console import warn
from pipeline.data import folders, images
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.infer_signature import DEFAULT_MAX_BATCH
from pipeline.data.interface import BATCH, Declared, Interface
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Range
from pipeline.tasks import own_call, text
from pipeline.tasks.processors import Pretrained, sound

SEQUENCE = "sequence"
_TUNED_LENGTHS = (32, 128)
_MOST_TOKENS = 16384  # in the largest batch, which the source model must run on the CPU
_TEXTS_A_FEED = 8
_BY_CLASS = {
    "Classification": "classification",
    "ObjectDetection": "detection",
    "WhisperForConditionalGeneration": "speech-to-text",
}
Model = tuple[Any, list[Declared] | None]  # a torch.nn.Module, and its inputs where they are known


def _saved_class(found: Pretrained) -> str:
    if found.is_timm and not found.config.architectures:
        return "TimmWrapperForImageClassification" if found.config.num_labels else "TimmWrapperModel"
    return str((found.config.architectures or ["AutoModel"])[0])


def pick_task(found: Pretrained) -> str | None:
    kind = _saved_class(found)
    task = next((task for ending, task in _BY_CLASS.items() if kind.endswith(ending)), None)
    if not task and (found.file("modules.json") or "ColBERT" in kind):  # of sentence-transformers
        return "embedding"
    return task or ("generation" if kind.endswith(("ForCausalLM", "LMHeadModel")) else None)


def arguments(settings: SourceSettings) -> dict[str, Any]:
    if not isinstance(settings.args, dict):
        raise BadSetting(("args",), "a hub model takes named arguments, which go to from_pretrained.")
    return settings.args


def weights(settings: SourceSettings) -> Any:
    """Load the class that the model was saved as."""
    found, named = Pretrained.of(settings), arguments(settings)
    kind = _saved_class(found)
    if found.is_timm and found.config.model_args:  # Transformers passes this itself, and timm takes it only once
        named = {"model_args": {k: v for k, v in found.config.model_args.items() if k != "num_classes"}, **named}
    with found.loading():
        module, report = getattr(found.library, kind).from_pretrained(
            found.location, revision=found.revision, output_loading_info=True, **named
        )
    if missing := sorted(report["missing_keys"]):
        problem = f"it lacks {len(missing)} weights of {kind}, such as '{missing[0]}', which would be random."
        raise BadSetting(("source",), f"{problem} Load it in a function, with the class that fits.")
    return module


def model(settings: SourceSettings) -> Model:
    module, found = weights(settings), Pretrained.of(settings)
    if not (settings.task or settings.outputs) and getattr(module, "pooler", None) and found.file("modules.json"):
        warn(
            f"{found.location} is an embedding model, and `pooler_output` is not its embedding. Set `task: embedding`."
        )
    return module, text_inputs(found.tokenizer) if settings.task and module.main_input_name == "input_ids" else None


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


def _of_answers(settings: SourceSettings, config: Any) -> dict[str, Any]:
    """Return the names of the classes, and how Transformers' pipelines turn logits into scores."""
    if settings.task not in ("classification", "detection"):
        return {}
    labels, kind = [name for _, name in sorted(config.id2label.items())], getattr(config, "problem_type", None)
    activation = "sigmoid" if kind == "multi_label_classification" or len(labels) == 1 else "softmax"
    activation = "none" if kind == "regression" and hasattr(config, "vocab_size") else activation
    return {"labels": labels, "activation": activation}


def own_answers(settings: SourceSettings, interface: Interface, samples: Sequence[Any]) -> tuple[str, list[Any]]:
    found, first = Pretrained.of(settings), samples[0]
    if not isinstance(first, Path):
        kind, options = (
            "text-classification",
            {"top_k": None, "truncation": True, "max_length": interface.task["max_length"]},
        )
    elif first.suffix.lower() in folders.AUDIO_SUFFIXES:
        kind, options = "audio-classification", {"top_k": None}
        samples = [sound(file, found.of_audio.sampling_rate) for file in samples]
    else:
        kind, options = "image-classification", {"top_k": len(interface.task["labels"])}
        samples = [images.opened(file, "RGB") for file in samples]
    if settings.task == "detection":
        kind, options = "object-detection", {"threshold": own_call.LEAST_SCORE}
    # Given a name, a pipeline would choose a class by itself, and might draw its head at random.
    part = "tokenizer" if not isinstance(first, Path) else "feature_extractor" if "audio" in kind else "image_processor"
    named = {part: found.location, "revision": found.revision, "trust_remote_code": False}
    pipeline = found.library.pipeline(kind, weights(settings).float(), device="cpu", **named)
    answers = [pipeline([sample], **options)[0] for sample in samples]
    for each in (each for answer in answers for each in answer if "box" in each):
        each["box"] = list(each["box"].values())
    return f"the {kind} pipeline of Transformers", answers


def files_of(settings: DataSettings, kind: str) -> list[Path]:
    if (found := folders.for_a_processor(settings)) is None or found[0] != kind:
        raise BadSetting(("data",), f"this task is validated on {kind}. Give such a file, or a folder of them.")
    return found[1]


def dataset(
    source: SourceSettings,
    settings: DataSettings,
    found: Pretrained | None = None,
    own_limit: int | None = None,
    of_text: Mapping[str, Any] | None = None,
) -> Dataset:
    """Samples that are arrays already are read as they are."""
    found, (kind, files) = found or Pretrained.of(source), folders.for_a_processor(settings) or (None, [])
    task = described(source, **_of_answers(source, found.config))
    if kind in ("images", "audio"):
        if not (found.is_timm or any(map(found.file, ("preprocessor_config.json", "processor_config.json")))):
            problem = f"it holds {kind}, such as {files[0]}, and {found.location} has no processor for that."
            raise BadSetting(("data",), f"{problem} For a text model, give only .txt files.")
        prepare = found.pixels if kind == "images" else found.features
        is_small = kind == "images" and source.task == "classification"  # a detector's large images fill the memory
        batch = {BATCH: Range(1, (1,), DEFAULT_MAX_BATCH)} if is_small else {}
        processor = found.config if found.is_timm else found.of_images if kind == "images" else found.of_audio
        return Dataset(settings, None, lambda: (Feed(str(f), prepare(f)) for f in files), batch, task, processor)
    if not hasattr(found.config, "vocab_size"):
        return Dataset(settings, task=task)

    positions = getattr(found.config, "max_position_embeddings", None)
    longest = max_length(source, own_limit, found.tokenizer.model_max_length, positions, usual=_MOST_TOKENS // 2)
    task |= {"max_length": longest, **(of_text or {})}
    form = text.TextFormat(found.tokenizer, task)

    def read() -> Iterator[Feed]:
        texts = text.lines(files)
        while some := list(itertools.islice(texts, _TEXTS_A_FEED)):
            yield Feed(str(settings.data), form.feed(some, longest))

    shortest = min(longest, max(1, found.tokenizer.num_special_tokens_to_add()))
    shortest = form.feed(["a"], longest)["input_ids"].shape[1] if task.keys() & {"prompt", "chat"} else shortest
    limits = {
        BATCH: Range(1, (1,), max(1, min(DEFAULT_MAX_BATCH, _MOST_TOKENS // longest))),
        SEQUENCE: Range(shortest, tuple(sorted({min(max(n, shortest), longest) for n in _TUNED_LENGTHS})), longest),
    }
    return Dataset(settings, None, read if files else None, limits, task, found.tokenizer)
