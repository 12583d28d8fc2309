"""`task: generation`: one token in, its logits out, and a KV cache of fixed size, so that a step is one CUDA graph."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.console import warn
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.interface import Declared
from pipeline.errors import BadSetting, require
from pipeline.runtime.manifest import Array
from pipeline.tasks import pretrained
from pipeline.tasks.processors import Pretrained, lines

STATE = {"past": "present"}
_SEQUENCES, _NEW_TOKENS = 8, 24  # that validation follows
_NOT_APPLIED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "bad_words_ids": [], "suppress_tokens": []}
_USUAL_LENGTH = 256  # each step reads the whole cache
_Sample = TypeVar("_Sample")


class Decoder(torch.nn.Module):
    """`past` is [layers, 2, heads, length, head size]. Its rows from `position` on are masked, and that one is set."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def logits(self, input_ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor, cache: Any, **_: Any) -> Any:
        return self.model(input_ids, attention_mask=mask, position_ids=places, **self.named(cache)).logits

    def named(self, cache: Any) -> dict[str, Any]:
        """Transformers renamed this argument."""
        return {"cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values": cache}

    def forward(self, input_ids: torch.Tensor, position: torch.Tensor, past: torch.Tensor, **others: Any) -> Any:
        rows, cache = torch.arange(past.shape[3], device=past.device), as_cache(past)
        seen = torch.cat([rows < position, rows[:1] == 0])  # the model appends the token's own row
        mask = torch.where(seen, 0.0, torch.finfo(torch.float32).min)[None, None, None]
        logits = self.logits(input_ids, mask, position[None], cache, **others)
        new = torch.stack([torch.cat([layer.keys[:, :, -1:], layer.values[:, :, -1:]]) for layer in cache.layers])
        return {"logits": logits[:, -1], "present": torch.where((rows == position)[:, None], new, past)}


def centred(weight: torch.Tensor) -> torch.nn.Parameter:
    """Return the last matmul's weights less their mean over the vocabulary, which changes no probability.

    GPT-2's logits share an offset near -100. fp16 would spend its digits on that, and a relative error would hide
    behind it. The weights are new, as the embedding may share the old.
    """
    return torch.nn.Parameter(weight.detach() - weight.detach().mean(dim=0))


@torch.no_grad()
def centre_logits(model: Any) -> None:
    """A model that goes on to change its logits, as by capping them, is left as it is."""
    head, probe = model.get_output_embeddings(), torch.zeros((1, 1), dtype=torch.long)
    if not isinstance(head, torch.nn.Linear):
        return
    before, weight = model(probe).logits.log_softmax(-1), head.weight
    head.weight = centred(weight)
    if not torch.allclose(model(probe).logits.log_softmax(-1), before, atol=1e-3):
        head.weight = weight


def as_cache(layers: torch.Tensor) -> Any:
    cache = require("transformers", extra="hub").DynamicCache()
    for number, layer in enumerate(layers):
        cache.update(layer[:1], layer[1:], number)
    return cache


def step_inputs(cache_shape: tuple[int, ...]) -> list[Declared]:
    ends = [Declared("input_ids", "int64", (1, 1)), Declared("position", "int64", (1,))]
    return [*ends, Declared("past", "float32", cache_shape)]


def steps(origin: str, tokens: Sequence[int], cache_shape: tuple[int, ...], **others: Array) -> Iterator[Feed]:
    for position, token in enumerate(tokens[: cache_shape[3]]):
        start = {} if position else {"past": np.zeros(cache_shape, np.float32)}
        yield Feed(origin, {"input_ids": np.array([[token]]), "position": np.array([position]), **start, **others})


def followed(samples: Iterable[_Sample], settings: DataSettings) -> list[tuple[_Sample, bool]]:
    """Return the samples that validation follows, each with whether it goes on until the cache is full."""
    first = list(itertools.islice(samples, min(_SEQUENCES, settings.max_samples or _SEQUENCES)))
    return [(sample, number == len(first)) for number, sample in enumerate(first, 1)]


def token_counts(room: int, to_the_end: bool) -> dict[str, int]:
    """Return the arguments for Transformers' `generate`."""
    room = max(1, room)
    return (
        {"min_new_tokens": room, "max_new_tokens": room} if to_the_end else {"max_new_tokens": min(_NEW_TOKENS, room)}
    )


def end_tokens(config: Any) -> list[int]:
    return [] if config.eos_token_id is None else np.ravel(config.eos_token_id).tolist()


def _cache_shape(settings: SourceSettings) -> tuple[int, ...]:
    config = Pretrained.of(settings).config
    length = pretrained.max_length(settings, getattr(config, "max_position_embeddings", 2**31), usual=_USUAL_LENGTH)
    window = getattr(config, "sliding_window", None) or length
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if config.is_encoder_decoder or kinds or window < length or not hasattr(config, "num_attention_heads"):
        problem = (
            "this is for decoders like GPT-2 and Llama, whose layers all attend to every one of `max_length` tokens."
        )
        raise BadSetting(("task",), f"{problem} Lower that to the model's window, or use TensorRT-LLM or vLLM.")
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, 2, heads, length, size


def _language_model(settings: SourceSettings) -> Any:
    if not (module := pretrained.weights(settings)).can_generate():
        problem = f"this is for decoders like GPT-2 and Llama, and {type(module).__name__} does not generate text."
        raise BadSetting(("task",), f"{problem} Choose another task, or remove it.")
    return module.float().eval()


def model(settings: SourceSettings) -> pretrained.Model:
    inputs = step_inputs(_cache_shape(settings))
    config = (module := _language_model(settings)).generation_config
    if ignored := [name for name, idle in _NOT_APPLIED.items() if getattr(config, name, None) not in (None, idle)]:
        warn(f"The model's generation config has {', '.join(ignored)}, which `generate` here does not apply.")
    centre_logits(module)
    return Decoder(module), inputs


def dataset(source: SourceSettings, settings: DataSettings) -> Dataset:
    """Each line is a prompt, followed by the tokens that Transformers chooses. The last one fills the cache."""
    found, shape, files = Pretrained.of(source), _cache_shape(source), pretrained.files_of(settings, "text")
    module = _language_model(source)

    @functools.cache
    def continued(text: str, to_the_end: bool) -> list[int]:
        prompt = found.tokenizer(text, truncation=True, max_length=max(1, shape[3] // 2), return_tensors="pt")
        count = token_counts(shape[3] - prompt["input_ids"].shape[1], to_the_end)
        return list(module.generate(**prompt, do_sample=False, num_beams=1, **count)[0].tolist())

    def read() -> Iterator[Feed]:
        for text, to_the_end in followed(lines(files), settings):
            yield from steps(str(settings.data), continued(text, to_the_end), shape)

    task = pretrained.described(source, state=STATE, max_length=shape[3], end=end_tokens(module.generation_config))
    return Dataset(settings, reader=read, task=task)
