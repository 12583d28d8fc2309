"""`task: generation`: one token in, its logits out, and a KV cache of fixed size, so that a step is one CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from pipeline.config.model import DataSettings, SourceSettings
from pipeline.data.feeds import Dataset, Feed
from pipeline.data.interface import Declared, Interface
from pipeline.errors import BadSetting, require, summary
from pipeline.runtime.manifest import Array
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
_Sample = TypeVar("_Sample")


class Decoder(torch.nn.Module):
    """`past` is [layers, 2, heads, length, head size], and its last `position` rows are filled.

    To the model this is a batch that is padded on the left, so its own windows and ALiBi apply as they are.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def logits(self, input_ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor, cache: Any, **_: Any) -> Any:
        taken = inspect.signature(self.model.forward).parameters
        given = {"attention_mask": mask, "use_cache": True, **self.named(cache)}
        if "position_ids" in taken:
            return self.model(input_ids, position_ids=places, **given).logits
        with contextlib.ExitStack() as hooks:  # BART and its kin would count the padding
            for part in (part for name, part in self.model.named_modules() if name.endswith("embed_positions")):
                at_place = functools.partial(_at_place, places[0])
                hooks.enter_context(part.register_forward_pre_hook(at_place, with_kwargs=True))
            return self.model(input_ids, **given).logits

    def named(self, cache: Any) -> dict[str, Any]:
        """Transformers renamed this argument."""
        return {"cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values": cache}

    def forward(self, input_ids: torch.Tensor, position: torch.Tensor, past: torch.Tensor, **others: Any) -> Any:
        length, cache = past.shape[3], as_cache(past[:, :, :, 1:])  # the model appends the token's own row
        mask = (torch.arange(length - 1, -1, -1, device=past.device) <= position).long()[None]
        logits = self.logits(input_ids, mask, position[None], cache, **others)
        return {"logits": logits[:, -1], "present": _as_tensor(cache)}


def _at_place(place: torch.Tensor, part: torch.nn.Module, args: Any, named: dict[str, Any]) -> Any:
    given = inspect.signature(part.forward).bind(*args, **named).arguments
    return (), {**given, "position_ids": place}


def _as_tensor(cache: Any) -> torch.Tensor:
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])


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
        return module(tokens, use_cache=True, **Decoder(module).named(cache)).logits[0], _as_tensor(cache)
    except Exception as error:
        raise _unfit(f"{type(module).__name__} has another kind of cache ({summary(error)})") from error


def _cache_shape(settings: SourceSettings, module: Any) -> tuple[int, ...]:
    limits = (getattr(module.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    length = pretrained.max_length(settings, *limits, 2**31, usual=_USUAL_LENGTH)
    layers, _, heads, rows, size = _after(module, torch.zeros((1, 1), dtype=torch.long))[1].shape
    if rows != 1:
        raise _unfit(f"{type(module).__name__} keeps {rows} rows for one")
    return layers, 2, heads, length, size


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
        past = torch.nn.functional.pad(whole[:, :, :, :position], (0, 0, length - position, 0))
        try:
            got = decoder(tokens[:, position : position + 1], torch.tensor([position]), past)["logits"][0]
        except Exception as error:
            raise _unfit(f"{type(decoder.model).__name__} takes no padded cache ({summary(error)})") from error
        want = wanted[position] - wanted[position].mean()
        if not (got - got.mean() - want).norm() <= _STEP_ERROR * want.norm():
            raise _unfit(f"with a cache of fixed size, {type(decoder.model).__name__} differs at token {position}")


def model(settings: SourceSettings) -> pretrained.Model:
    shape = _cache_shape(settings, module := _language_model(settings))
    if not needs_own_logits(module.generation_config):
        centre_logits(module)
    return Decoder(module), step_inputs(shape)


def dataset(source: SourceSettings, settings: DataSettings) -> Dataset:
    """Each line is a prompt, followed by the tokens that Transformers chooses. The last one fills the cache."""
    found, files = Pretrained.of(source), pretrained.files_of(settings, "text")
    shape = _cache_shape(source, module := _language_model(source))

    @functools.cache
    def continued(line: str, to_the_end: bool) -> list[int]:
        prompt = found.tokenizer(line, truncation=True, max_length=max(1, shape[3] // 2))["input_ids"]
        return _greedy(module, prompt, **token_counts(shape[3] - len(prompt), to_the_end))

    def read() -> Iterator[Feed]:
        for line, to_the_end in followed(text.lines(files), settings):
            yield from steps(str(settings.data), continued(line, to_the_end), shape)

    task = pretrained.described(source, state=STATE, max_length=shape[3], **rules(module.generation_config))
    return Dataset(settings, reader=read, task=task, processor=Pretrained.of(source).tokenizer)


def _greedy(module: Any, prompt: list[int], **counts: int) -> list[int]:
    given = {"input_ids": (ids := torch.tensor([prompt])), "attention_mask": torch.ones_like(ids)}
    return list(module.generate(**given, do_sample=False, num_beams=1, **counts)[0].tolist())


def own_answers(settings: SourceSettings, interface: Interface, samples: Sequence[Any]) -> tuple[str, list[Any]]:
    module, tokenizer, answers = _language_model(settings), Pretrained.of(settings).tokenizer, []
    _refuse_other_steps(Decoder(module), interface.task["max_length"])
    for prompt in tokenizer(list(samples))["input_ids"]:
        tokens = _greedy(module, prompt, max_new_tokens=own_call.new_tokens(interface))
        answers.append(new_text(tokenizer, tokens, len(prompt), interface.task["end"]))
    return "the greedy `generate` of Transformers", answers
