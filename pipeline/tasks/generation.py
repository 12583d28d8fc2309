"""`task: generation`: a token or a block of them in, the next one's logits out, and a KV cache that does not grow.

So each step is one CUDA graph.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.data import texts
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.interface import BATCH, Declared, Interface
from pipeline.errors import BadSetting, require, summary
from pipeline.runtime.generation import prompt_steps
from pipeline.runtime.manifest import Array, Range
from pipeline.tasks import own_call, pretrained, text
from pipeline.tasks.processors import Pretrained

STATE = {"past": "present"}
_SEQUENCES, _NEW_TOKENS = 8, 24  # that validation follows
# The settings of a generation config that change a greedy choice, each with the value at which it does not.
_APPLIED: dict[str, object] = {
    "repetition_penalty": 1,
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id"), None),
}
_NOT_APPLIED: dict[str, object] = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "token_healing", "return_timestamps"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "stop_strings", "watermarking_config"), None),
}
_STEP_ERROR = 2e-3
_USUAL_LENGTH = 256  # each step reads the whole cache
_SHORT_CACHE, _BLOCK = 64, 32  # tokens
_MOST_SEQUENCES, _MOST_CACHE_BYTES = 32, 384 * 2**20  # of a batch, which validation stores and runs on the CPU
TOKENS, CACHE = "tokens", "cache"
_Sample = TypeVar("_Sample")


class Decoder(torch.nn.Module):
    """`past` is [layers, 2, batch, heads, cache, head size], and its last `position` rows are filled.

    To the model this is a batch that is padded on the left, so its own windows and ALiBi apply as they are. A block
    of tokens that starts with padding has a negative `position`.
    """

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__()
        self.model, self._last_place = model, max_length - 1

    def logits(self, input_ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor, cache: Any, **_: Any) -> Any:
        taken = inspect.signature(self.model.forward).parameters
        given = {"attention_mask": mask, "use_cache": True, **self.named(cache)}
        given |= {"logits_to_keep": 1} if "logits_to_keep" in taken else {}
        if "position_ids" in taken:
            return self.model(input_ids, position_ids=places, **given).logits
        with contextlib.ExitStack() as hooks:  # BART and its kin would count the padding
            for part in (part for name, part in self.model.named_modules() if name.endswith("embed_positions")):
                at_place = functools.partial(_at_place, places.flatten())
                hooks.enter_context(part.register_forward_pre_hook(at_place, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(lambda _, __, rows: rows.reshape(*places.shape, -1)))
            return self.model(input_ids, **given).logits

    def named(self, cache: Any) -> dict[str, Any]:
        """Transformers renamed this argument."""
        return {"cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values": cache}

    def forward(self, input_ids: torch.Tensor, position: torch.Tensor, past: torch.Tensor, **others: Any) -> Any:
        count, length = input_ids.shape[1], past.shape[4]
        cache = as_cache(past.narrow(4, count, length - count))  # the model appends the tokens' own rows
        mask = torch.arange(length, device=past.device) >= length - (position[:, None] + count).clamp(min=1)
        places = (position[:, None] + torch.arange(count, device=past.device)).clamp(0, self._last_place)
        logits = self.logits(input_ids, mask.long(), places, cache, **others)
        return {"logits": logits[:, -1], "present": torch.where(mask[:, None, :, None], _as_tensor(cache), 0)}


def _at_place(place: torch.Tensor, part: torch.nn.Module, args: Any, named: dict[str, Any]) -> Any:
    given = inspect.signature(part.forward).bind(*args, **named).arguments
    return (), {**given, "position_ids": place}


def _as_tensor(cache: Any) -> torch.Tensor:
    return torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])


@dataclass(frozen=True)
class Shapes:
    """A decoder's inputs, tuned for one sequence and a batch, one token and a block, and a short cache and a whole."""

    layers: int
    heads: int
    length: int
    head_size: int

    @functools.cached_property
    def _sizes(self) -> dict[str, tuple[int, ...]]:
        short = min(self.length, _SHORT_CACHE * math.ceil(self.length / 4 / _SHORT_CACHE))
        short = short if 2 * short <= self.length else self.length
        fitting = _MOST_CACHE_BYTES // (self.layers * 2 * self.heads * self.length * self.head_size * 4)
        ends = {
            BATCH: (1, min(_MOST_SEQUENCES, 2 ** (max(fitting, 1).bit_length() - 1))),
            TOKENS: (1, max(1, min(_BLOCK, short // 2))),
            CACHE: (short, self.length),
        }
        return {axis: tuple(sorted(set(own))) for axis, own in ends.items()}

    @property
    def ranges(self) -> dict[str, Range]:
        return {axis: Range(own[0], own, own[-1]) for axis, own in self._sizes.items() if len(own) > 1}

    def axis(self, name: str) -> int | str:
        return name if name in self.ranges else self._sizes[name][0]

    @property
    def inputs(self) -> list[Declared]:
        batch, tokens, cache = map(self.axis, (BATCH, TOKENS, CACHE))
        return [
            Declared("input_ids", "int64", (batch, tokens)),
            Declared("position", "int64", (batch,)),
            Declared("past", "float32", (self.layers, 2, batch, self.heads, cache, self.head_size)),
        ]

    def steps(self, origin: str, tokens: Sequence[int], prompt: int, **others: Array) -> Iterator[Feed]:
        """Yield the feeds of one sequence as they are served. Its first `prompt` tokens go in by blocks."""
        tokens = tokens[: self.length]
        cache = next(size for size in self._sizes[CACHE] if size >= len(tokens))
        start = {"past": np.zeros((self.layers, 2, 1, self.heads, cache, self.head_size), np.float32)}
        later = ({"input_ids": np.array([[t]]), "position": np.array([n])} for n, t in enumerate(tokens) if n >= prompt)
        for feed in itertools.chain(prompt_steps([tokens[:prompt]], self._sizes[TOKENS]), later):
            yield Feed(origin, {**feed, **start, **others})
            start = {}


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
        cache.update(layer[0], layer[1], number)
    return cache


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


def rules(config: Any) -> dict[str, Any]:
    """Return what greedy decoding takes from a model's generation config."""

    def stated(settings: dict[str, object]) -> dict[str, Any]:
        values = {name: getattr(config, name, None) for name in settings}
        return {name: value for name, value in values.items() if value not in (None, [], settings[name])}

    if ignored := stated(_NOT_APPLIED):
        problem = f"the model's generation config has {', '.join(ignored)}, which an engine's `generate` cannot apply."
        raise BadSetting(("task",), f"{problem} Save a copy of the model without that.")
    return {
        "end": [] if config.eos_token_id is None else np.ravel(config.eos_token_id).tolist(),
        "suppressed": list(config.suppress_tokens or ()),
        "suppressed_first": list(config.begin_suppress_tokens or ()),
        **stated(_APPLIED),
    }


def needs_own_logits(config: Any) -> bool:
    """A repetition penalty goes by a logit's sign and size, which centring would change."""
    return "repetition_penalty" in rules(config)


def new_text(tokenizer: Any, tokens: list[int], count: int, end: Sequence[int]) -> str:
    """Return what Transformers has written after a prompt of `count` tokens."""
    tokens = tokens[:-1] if len(tokens) > count and tokens[-1] in end else tokens
    before, whole = (tokenizer.decode(own, skip_special_tokens=True) for own in (tokens[:count], tokens))
    return str(whole.removeprefix(before))


def _unfit(cause: str) -> BadSetting:
    problem = f"this is for decoders like GPT-2 and Llama, with keys and values for each token, and {cause}."
    return BadSetting(("task",), f"{problem} Choose another task, or remove it.")


@torch.no_grad()
def _after(module: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits and the cache of one plain call."""
    cache = as_cache(torch.empty(0))
    try:
        return module(tokens, use_cache=True, **Decoder(module, 1).named(cache)).logits[0], _as_tensor(cache)
    except Exception as error:
        raise _unfit(f"{type(module).__name__} has another kind of cache ({summary(error)})") from error


def _shapes(settings: SourceSettings, module: Any) -> Shapes:
    limits = (getattr(module.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    length = pretrained.max_length(settings, *limits, 2**31, usual=_USUAL_LENGTH)
    layers, _, _, heads, rows, size = _after(module, torch.zeros((1, 1), dtype=torch.long))[1].shape
    if rows != 1:
        raise _unfit(f"{type(module).__name__} keeps {rows} rows for one")
    return Shapes(layers, heads, length, size)


def _language_model(settings: SourceSettings) -> Any:
    if not (module := pretrained.weights(settings)).can_generate():
        raise _unfit(f"{type(module).__name__} does not generate text")
    kinds = set(getattr(module.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if module.config.is_encoder_decoder or kinds:
        raise _unfit(f"{type(module).__name__} has {', '.join(sorted(kinds)) or 'an encoder'}")
    return module.float().eval()


@torch.no_grad()
def _refuse_other_steps(decoder: Decoder, length: int) -> None:
    """A short answer would not show a window or a position that is wrong late in the cache."""
    size = decoder.model.get_input_embeddings().num_embeddings
    tokens = torch.randint(size // 2, size, (1, length), generator=torch.Generator().manual_seed(0))
    wanted, whole = _after(decoder.model, tokens)
    for position in (length // 2, length - 1):
        past = torch.nn.functional.pad(whole[..., :position, :], (0, 0, length - position, 0))
        try:
            got = decoder(tokens[:, position : position + 1], torch.tensor([position]), past)["logits"][0]
        except Exception as error:
            raise _unfit(f"{type(decoder.model).__name__} takes no padded cache ({summary(error)})") from error
        want = wanted[position] - wanted[position].mean()
        if not (got - got.mean() - want).norm() <= _STEP_ERROR * want.norm():
            raise _unfit(f"with a cache of fixed size, {type(decoder.model).__name__} differs at token {position}")


def model(settings: SourceSettings) -> pretrained.Model:
    shapes = _shapes(settings, module := _language_model(settings))
    if not needs_own_logits(module.generation_config):
        centre_logits(module)
    return Decoder(module, shapes.length), shapes.inputs


def dataset(source: SourceSettings, settings: DataSettings) -> Dataset:
    """Each line is a prompt, followed by the tokens that Transformers chooses. The last one fills the cache."""
    found, files = Pretrained.of(source), pretrained.files_of(settings, "text")
    shapes = _shapes(source, module := _language_model(source))

    @functools.cache
    def continued(line: str, to_the_end: bool) -> tuple[list[int], int]:
        prompt = found.tokenizer(line, truncation=True, max_length=max(1, shapes.length // 2))["input_ids"]
        if not prompt:
            raise BadSetting(("data",), f"the prompt {line!r} has no tokens. Remove it.")
        return _greedy(module, [prompt], **token_counts(shapes.length - len(prompt), to_the_end))[0], len(prompt)

    def read() -> Iterator[Feed]:
        for line, to_the_end in followed(texts.singly(texts.read(files)), settings):
            yield from shapes.steps(str(settings.data), *continued(line, to_the_end))

    facts = {"state": STATE, "max_length": shapes.length, "plain_tokenizer": text.writes_plainly(found.tokenizer)}
    task = pretrained.described(source, **facts, **rules(module.generation_config))
    return Dataset(settings, None, read, shapes.ranges, task, Pretrained.of(source).tokenizer)


def _greedy(module: Any, prompts: Sequence[list[int]], **counts: int) -> list[list[int]]:
    longest = max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(own)) + own for own in prompts], device=module.device)
    made = module.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), do_sample=False, num_beams=1, **counts)
    return [own + new for own, new in zip(prompts, made[:, longest:].tolist(), strict=True)]


def library_call(settings: SourceSettings, interface: Interface, on_gpu: bool) -> own_call.LibraryCall:
    module, tokenizer, length = (
        _language_model(settings),
        Pretrained.of(settings).tokenizer,
        interface.task["max_length"],
    )
    if not on_gpu:
        _refuse_other_steps(Decoder(module, length), length)
    module, count = own_call.placed(module, on_gpu), own_call.new_tokens(interface, on_gpu)

    def call(samples: Sequence[str]) -> list[str]:
        return [
            new_text(tokenizer, tokens, len(prompt), interface.task["end"])
            for some in own_call.in_batches(tokenizer(list(samples))["input_ids"], own_call.BATCH if on_gpu else 1)
            for prompt, tokens in zip(some, _greedy(module, some, max_new_tokens=count), strict=True)
        ]

    return own_call.LibraryCall("the greedy `generate` of Transformers", call)
