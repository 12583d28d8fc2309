"""A model of Transformers as it is, which is all that `task: classification` needs. The other tasks build on this."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.console import warn
from pipeline.data import folders
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.infer_signature import DEFAULT_MAX_BATCH
from pipeline.data.interface import BATCH, Declared
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Range
from pipeline.tasks.processors import Pretrained, lines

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


def pick_task(found: Pretrained) -> str | None:
    kind = (found.config.architectures or [""])[0]
    task = next((task for ending, task in _BY_CLASS.items() if kind.endswith(ending)), None)
    if not task and found.has_file("modules.json"):  # of sentence-transformers
        return "embedding"
    return task or ("generation" if kind.endswith(("ForCausalLM", "LMHeadModel")) else None)


def arguments(settings: SourceSettings) -> dict[str, Any]:
    if not isinstance(settings.args, dict):
        raise BadSetting(("args",), "a hub model takes named arguments, which go to from_pretrained.")
    return settings.args


def weights(settings: SourceSettings) -> Any:
    """Load the class that the model was saved as."""
    found, named = Pretrained.of(settings), arguments(settings)
    kind = (found.config.architectures or ["AutoModel"])[0]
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
    if not (settings.task or settings.outputs) and getattr(module, "pooler", None) and found.has_file("modules.json"):
        warn(
            f"{found.location} is an embedding model, and `pooler_output` is not its embedding. Set `task: embedding`."
        )
    return module, text_inputs(found) if settings.task and module.main_input_name == "input_ids" else None


def text_inputs(found: Pretrained) -> list[Declared]:
    return [Declared(name, "int64", (BATCH, SEQUENCE)) for name in found.tokenizer.model_input_names]


def max_length(settings: SourceSettings, *limits: int | None, usual: int | None = None) -> int:
    """Return the setting, or else the least of the model's limits and of a usual length."""
    own = min(filter(None, limits))
    if (settings.max_length or 0) > own:
        raise BadSetting(("max_length",), f"the model takes at most {own} tokens. Lower this.")
    return settings.max_length or min(own, usual or own)


def described(settings: SourceSettings, **facts: Any) -> dict[str, Any]:
    """Return the manifest's `task`."""
    return {"name": settings.task, "location": Pretrained.of(settings).location, "revision": settings.revision, **facts}


def save_processor(settings: SourceSettings, data: Dataset, folder: Path) -> None:
    """Keep what prepares the samples, so that it is versioned with the engine, and serving needs no hub."""
    found, (kind, _) = Pretrained.of(settings), folders.for_a_processor(data.settings) or (None, [])
    if "max_length" in data.task:
        found.tokenizer.save_pretrained(folder)
    elif kind:
        (found.of_images if kind == "images" else found.of_audio).save_pretrained(folder)


def files_of(settings: DataSettings, kind: str) -> list[Path]:
    if (found := folders.for_a_processor(settings)) is None or found[0] != kind:
        raise BadSetting(("data",), f"this task is validated on {kind}. Give such a file, or a folder of them.")
    return found[1]


def dataset(
    source: SourceSettings, settings: DataSettings, own_limit: int | None = None, lower_case: bool = False
) -> Dataset:
    """Samples that are arrays already are read as they are."""
    found, (kind, files) = Pretrained.of(source), folders.for_a_processor(settings) or (None, [])
    found.lower_case = lower_case
    if kind in ("images", "audio"):
        if not any(map(found.has_file, ("preprocessor_config.json", "processor_config.json"))):
            problem = f"it holds {kind}, such as {files[0]}, and {found.location} has no processor for that."
            raise BadSetting(("data",), f"{problem} For a text model, give only .txt files.")
        prepare = found.pixels if kind == "images" else found.features
        is_small = kind == "images" and source.task == "classification"  # a detector's large images fill the memory
        batch = {BATCH: Range(1, (1,), DEFAULT_MAX_BATCH)} if is_small else {}
        return Dataset(settings, None, lambda: (Feed(str(f), prepare(f)) for f in files), batch, described(source))
    if not hasattr(found.config, "vocab_size"):
        return Dataset(settings, task=described(source))
    positions = getattr(found.config, "max_position_embeddings", None)
    longest = max_length(source, own_limit, found.tokenizer.model_max_length, positions, usual=_MOST_TOKENS // 2)

    def read() -> Iterator[Feed]:
        texts = lines(files)
        while some := list(itertools.islice(texts, _TEXTS_A_FEED)):
            yield Feed(str(settings.data), found.tokens(some, longest))

    shortest = min(longest, max(1, found.tokenizer.num_special_tokens_to_add()))
    limits = {
        BATCH: Range(1, (1,), max(1, min(DEFAULT_MAX_BATCH, _MOST_TOKENS // longest))),
        SEQUENCE: Range(shortest, tuple(sorted({min(n, longest) for n in _TUNED_LENGTHS})), longest),
    }
    return Dataset(
        settings, None, read if files else None, limits, described(source, max_length=longest, lower_case=lower_case)
    )
