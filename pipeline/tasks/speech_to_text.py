"""`task: speech-to-text`: Whisper as two engines. The encoder gives the keys and values that the decoder attends to."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.interface import Declared
from pipeline.errors import BadSetting, require
from pipeline.tasks import generation, pretrained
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
        self.head.weight = generation.centred(self.head.weight)

    def logits(
        self, input_ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor, cache: Any, **others: Any
    ) -> Any:
        audio = others["audio"]
        both = require("transformers", extra="hub").EncoderDecoderCache(cache, generation.as_cache(audio))
        unread = audio.new_zeros(1, audio.shape[3], self.head.in_features)  # the cache is read instead
        given = {"attention_mask": mask, "position_ids": places, "encoder_hidden_states": unread}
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


def _rules(config: Any) -> dict[str, Any]:
    """Return what greedy decoding takes from the model's generation config."""
    multilingual = getattr(config, "is_multilingual", False)
    task = [config.task_to_id["transcribe"]] if multilingual else []
    return {
        "start": [config.decoder_start_token_id, *task, config.no_timestamps_token_id],
        "languages": {name.strip("<|>"): token for name, token in config.lang_to_id.items()} if multilingual else {},
        "end": generation.end_tokens(config),
        "suppressed": list(config.suppress_tokens or ()),
        "suppressed_first": list(config.begin_suppress_tokens or ()),
    }


def dataset(source: SourceSettings, settings: DataSettings) -> Dataset:
    found, files = Pretrained.of(source), pretrained.files_of(settings, "audio")
    if source.part == "encoder":
        return pretrained.dataset(source, settings)
    shape, _ = _shapes(source, (whisper := _whisper(source)).config)
    rules = _rules(whisper.generation_config)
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
    return Dataset(settings, reader=read, task=pretrained.described(source, **facts))
