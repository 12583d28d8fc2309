"""`task: speech-to-text`: Whisper as two engines."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.config.task_kinds import PROCESSOR
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.interface import BATCH, Declared, Interface
from pipeline.errors import BadSetting, require
from pipeline.runtime import Engine
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.tasks import generation, own_call, pretrained, text
from pipeline.tasks.processors import Pretrained
from pipeline.tasks.spectrogram import Spectrogram


class Encoder(torch.nn.Module):
    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.encoder = whisper.model.encoder

    def forward(self, input_features: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"audio": self.encoder(input_features).last_hidden_state}


class _AttentionToAudio(torch.nn.Module):
    """Cross-attention with the keys' weights applied to the queries, and the values' to the result.

    All heads and layers then read the encoder's one output, and a batch needs no keys and values of the audio.
    """

    def __init__(self, attention: Any) -> None:
        super().__init__()
        heads, width = attention.num_heads, attention.embed_dim
        self.q_proj, self.out_proj, self.bias = attention.q_proj, attention.out_proj, attention.v_proj.bias
        keys, values = (part.weight.detach().view(heads, -1, width) for part in (attention.k_proj, attention.v_proj))
        self.keys, self.values = (
            torch.nn.Parameter(keys * attention.scaling),
            torch.nn.Parameter(values.mT.contiguous()),
        )

    def forward(self, hidden_states: torch.Tensor, key_value_states: torch.Tensor, **_: Any) -> tuple[Any, None]:
        (batch, tokens, width), heads, audio = hidden_states.shape, len(self.keys), key_value_states

        # With the heads first, as [heads, rows, size], TensorRT-RTX 1.4 gets these matmuls wrong.
        queries = self.q_proj(hidden_states).view(batch, tokens, heads, -1).transpose(1, 2) @ self.keys
        weights = (queries.reshape(batch, heads * tokens, width) @ audio.mT).softmax(-1)
        heard = (weights @ audio).view(batch, heads, tokens, width) @ self.values
        return self.out_proj(heard.transpose(1, 2).reshape(batch, tokens, width) + self.bias), None


class WhisperDecoder(generation.Decoder):
    def __init__(self, whisper: Any, max_length: int) -> None:
        super().__init__(whisper.model.decoder, max_length)
        self.head = whisper.proj_out
        if not generation.needs_own_logits(whisper.generation_config):
            self.head.weight = generation.centred(self.head.weight)
        for layer in self.model.layers:
            layer.encoder_attn = _AttentionToAudio(layer.encoder_attn)

    def logits(
        self, input_ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor, cache: Any, **others: Any
    ) -> Any:
        keys = torch.arange(mask.shape[1], device=mask.device)
        own = keys[-input_ids.shape[1] :, None]  # padding attends to itself, so that no row is empty
        is_seen = ((mask[:, None, None] > 0) & (keys <= own)) | (keys == own)
        bias = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)
        given = {"attention_mask": bias, "position_ids": places, "encoder_hidden_states": others["audio"]}
        return self.head(self.model(input_ids, **given, **self.named(cache)).last_hidden_state[:, -1:])


def _whisper(settings: SourceSettings) -> Any:
    if (kind := Pretrained.of(settings).config.model_type) != "whisper":
        raise BadSetting(
            ("task",), f"this is for Whisper, and the model is {kind}. Remove it, to convert that as it is."
        )
    return pretrained.weights(settings).float().eval()


def _shapes(settings: SourceSettings, config: Any) -> generation.Shapes:
    heads, length = config.decoder_attention_heads, pretrained.max_length(settings, config.max_target_positions)
    return generation.Shapes(config.decoder_layers, heads, length, config.d_model // heads)


def model(settings: SourceSettings) -> pretrained.Model:
    config = (whisper := _whisper(settings)).config
    if settings.part == "encoder":
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions
        return Encoder(whisper), [Declared("input_features", "float32", shape)]
    shapes = _shapes(settings, config)
    audio = Declared("audio", "float32", (shapes.axis(BATCH), config.max_source_positions, config.d_model))
    return WhisperDecoder(whisper, shapes.length), [*shapes.inputs, audio]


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

    def pieces() -> Iterator[Feed]:
        cut = Spectrogram(found.of_audio.to_dict()).pieces
        return (Feed(str(file), found.features_of(piece)) for file in files for piece in cut(file))

    if source.part == "encoder":
        return replace(pretrained.dataset(source, settings), reader=pieces)
    shapes = _shapes(source, (whisper := _whisper(source)).config)
    rules = _rules(whisper)
    prompt = len(rules["start"]) + bool(rules["languages"])
    followed = functools.cache(lambda: generation.followed(pieces(), settings))

    @functools.cache
    def transcribed(number: int) -> list[Feed]:
        piece, to_the_end = followed()[number]
        features = torch.from_numpy(np.asarray(piece.arrays["input_features"]))
        with torch.no_grad():
            audio = Encoder(whisper)(features)["audio"].numpy()
            counts = generation.token_counts(shapes.length - prompt, to_the_end)
            tokens = whisper.generate(features, **counts, return_dict_in_generate=True)["sequences"][0].tolist()
        return list(shapes.steps(piece.origin, tokens, prompt, audio=audio))

    def read() -> Iterator[Feed]:
        return (feed for number in range(len(followed())) for feed in transcribed(number))

    facts = {"state": generation.STATE, "max_length": shapes.length, **rules}
    facts["plain_tokenizer"] = text.writes_plainly(found.tokenizer, last=rules["start"][-1])
    return Dataset(settings, None, read, shapes.ranges, pretrained.described(source, **facts), found.tokenizer)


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


def library_call(settings: SourceSettings, interface: Interface, on_gpu: bool) -> own_call.LibraryCall:
    found, whisper = Pretrained.of(settings), own_call.placed(_whisper(settings), on_gpu)
    options = {"do_sample": False, "num_beams": 1, "force_unique_generate_call": True}
    options |= {"max_new_tokens": own_call.new_tokens(interface, on_gpu)}
    count = len(interface.task["start"]) + bool(interface.task["languages"])
    cut = Spectrogram(found.of_audio.to_dict()).pieces

    def call(files: Sequence[Path]) -> list[str]:
        recordings, written = list(map(cut, files)), []
        for some in own_call.in_batches([p for own in recordings for p in own], own_call.BATCH if on_gpu else 1):
            features = torch.from_numpy(found.features_of(list(some))["input_features"]).to(
                whisper.device, whisper.dtype
            )
            for tokens in whisper.generate(features, **options).tolist():
                written.append(generation.new_text(found.tokenizer, tokens, count, interface.task["end"]))
        parts = iter(written)
        return ["".join(next(parts) for _ in own) for own in recordings]

    return own_call.LibraryCall("the greedy `generate` of Transformers", call)
