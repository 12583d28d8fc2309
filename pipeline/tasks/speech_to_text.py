"""`task: speech-to-text`: Whisper as two engines. The encoder gives the keys and values that the decoder attends to."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.interface import Declared, Interface
from pipeline.errors import BadSetting, require
from pipeline.runtime import Engine
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.tasks import generation, own_call, pretrained
from pipeline.tasks.kinds import PROCESSOR
from pipeline.tasks.processors import Pretrained


class Encoder(torch.nn.Module):
    """`audio` is [layers, 2, heads, frames, head size]."""

    def __init__(self, whisper: Any) -> None:
        super().__init__()
        attentions = [layer.encoder_attn for layer in whisper.model.decoder.layers]
        self.encoder, self._heads = whisper.model.encoder, whisper.config.decoder_attention_heads
        self.projections = torch.nn.ModuleList(part for own in attentions for part in (own.k_proj, own.v_proj))

    def forward(self, input_features: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = self.encoder(input_features).last_hidden_state[0]
        projected = torch.stack([project(hidden) for project in self.projections])
        return {"audio": projected.reshape(len(projected) // 2, 2, len(hidden), self._heads, -1).transpose(2, 3)}


class WhisperDecoder(generation.Decoder):
    def __init__(self, whisper: Any) -> None:
        super().__init__(whisper.model.decoder)
        self.head = whisper.proj_out
        if not generation.needs_own_logits(whisper.generation_config):
            self.head.weight = generation.centred(self.head.weight)

    def logits(
        self, input_ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor, cache: Any, **others: Any
    ) -> Any:
        audio = others["audio"]
        both = require("transformers", extra="hub").EncoderDecoderCache(cache, generation.as_cache(audio))
        unread = audio.new_zeros(1, audio.shape[3], self.head.in_features)  # the cache is read instead
        bias = torch.where(mask > 0, 0.0, torch.finfo(torch.float32).min)[:, None, None]
        given = {"attention_mask": bias, "position_ids": places, "encoder_hidden_states": unread}
        hidden = self.model(input_ids, **given, **self.named(both)).last_hidden_state
        return self.head(hidden)


def _whisper(settings: SourceSettings) -> Any:
    if (kind := Pretrained.of(settings).config.model_type) != "whisper":
        raise BadSetting(
            ("task",), f"this is for Whisper, and the model is {kind}. Remove it, to convert that as it is."
        )
    return pretrained.weights(settings).float().eval()


def _shapes(settings: SourceSettings, config: Any) -> list[tuple[int, ...]]:
    """Return those of the decoder's own cache, and of the audio."""
    heads, own = config.decoder_attention_heads, pretrained.max_length(settings, config.max_target_positions)
    return [(config.decoder_layers, 2, heads, n, config.d_model // heads) for n in (own, config.max_source_positions)]


def model(settings: SourceSettings) -> pretrained.Model:
    config = (whisper := _whisper(settings)).config
    if settings.part == "encoder":
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions
        return Encoder(whisper), [Declared("input_features", "float32", shape)]
    own, audio = _shapes(settings, config)
    return WhisperDecoder(whisper), [*generation.step_inputs(own), Declared("audio", "float32", audio)]


def _rules(whisper: Any) -> dict[str, Any]:
    """Return what greedy decoding takes from the model's generation config. `start` leaves out the language."""
    config = whisper.generation_config
    languages = {name.strip("<|>"): token for name, token in getattr(config, "lang_to_id", {}).items()}
    language, task, tasks = (getattr(config, name, None) for name in ("language", "task", "task_to_id"))
    forced = getattr(config, "forced_decoder_ids", None) or getattr(whisper.config, "forced_decoder_ids", None) or ()
    tokens = [] if language or task else [token for _, token in forced if token is not None]
    if language:
        names = require("transformers.models.whisper.tokenization_whisper", extra="hub").TO_LANGUAGE_CODE
        language = names.get(language.lower(), language.lower().strip("<|>"))
    language = language or next((code for code, token in languages.items() if token in tokens), None)

    def start(*middle: int) -> list[int]:
        return [config.decoder_start_token_id, *middle, config.no_timestamps_token_id]

    # A language that is named, here or by the caller, sets the forced tokens aside.
    chosen = [tasks[task or "transcribe"]] if tasks and languages else []
    is_named = task or getattr(config, "language", None)
    return {
        "start": start(*(chosen if is_named else (token for token in tokens if token in (tasks or {}).values()))),
        "start_with_language": start(*chosen),
        "languages": languages,
        "language": language,
        **generation.rules(config),
    }


def dataset(source: SourceSettings, settings: DataSettings) -> Dataset:
    found, files = Pretrained.of(source), pretrained.files_of(settings, "audio")
    if source.part == "encoder":
        return pretrained.dataset(source, settings)
    shape, _ = _shapes(source, (whisper := _whisper(source)).config)
    rules = _rules(whisper)
    room = shape[3] - len(rules["start"]) - bool(rules["languages"])

    @functools.cache
    def transcribed(file: Path, to_the_end: bool) -> list[Feed]:
        features = torch.from_numpy(found.features(file)["input_features"])
        with torch.no_grad():
            audio = Encoder(whisper)(features)["audio"].numpy()
            result = whisper.generate(
                features, **generation.token_counts(room, to_the_end), return_dict_in_generate=True
            )
        return list(generation.steps(str(file), result["sequences"][0].tolist(), shape, audio=audio))

    def read() -> Iterator[Feed]:
        return (feed for sample in generation.followed(files, settings) for feed in transcribed(*sample))

    facts = {"state": generation.STATE, "max_length": shape[3], **rules}
    return Dataset(settings, reader=read, task=pretrained.described(source, **facts), processor=found.tokenizer)


def encoder(settings: SourceSettings, interface: Interface, folder: Path) -> Engine:
    """Return a stand-in for the engine that a decoder is served with, and save its processor in a folder."""
    Pretrained.of(settings).of_audio.save_pretrained(folder / PROCESSOR)
    module, declared = model(settings.model_copy(update={"part": "encoder"}))
    inputs = tuple(Tensor(t.name, "float32", cast(tuple[int, ...], t.shape)) for t in declared or ())
    task = {key: interface.task[key] for key in ("name", "location", "revision")}
    own = Interface(inputs, None, None, {}, {}, False, interface.inputs[-1:], task=task)

    @torch.no_grad()
    def run(feed: Arrays) -> Arrays:
        return {"audio": module(torch.from_numpy(feed["input_features"]))["audio"].numpy()}

    return own_call.stand_in(own, run)


def own_answers(settings: SourceSettings, interface: Interface, samples: Sequence[Any]) -> tuple[str, list[Any]]:
    found, whisper, answers = Pretrained.of(settings), _whisper(settings), []
    options = {"do_sample": False, "num_beams": 1, "force_unique_generate_call": True}
    count = len(interface.task["start"]) + bool(interface.task["languages"])
    for file in samples:
        features = torch.from_numpy(found.features(file)["input_features"])
        tokens = whisper.generate(features, max_new_tokens=own_call.new_tokens(interface), **options)[0].tolist()
        answers.append(generation.new_text(found.tokenizer, tokens, count, interface.task["end"]))
    return "the greedy `generate` of Transformers", answers
