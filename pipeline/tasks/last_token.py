"""Let a classifier that reads one token of each text do so in any batch, with shapes that do not depend on the data.

BART and T5 pick their last end token by a boolean index, which TensorRT-RTX cannot build. A decoder, such as GPT-2,
finds its last token by the padding token of its config, and refuses a batch if that names none.
"""

from __future__ import annotations

import types
from typing import Any


def _reads_the_end_token(model: Any) -> bool:
    return bool(model.config.is_encoder_decoder) and hasattr(model, "classification_head")


def takes_any_batch(model: Any) -> bool:
    """Whether the library's own model takes any texts together."""
    lacks_padding = hasattr(model, "score") and model.config.get_text_config().pad_token_id is None
    return not (lacks_padding or _reads_the_end_token(model))


def for_any_batch(model: Any) -> Any:
    """The model keeps its class and the names of its weights."""
    if not takes_any_batch(model):
        model.forward = types.MethodType(_forward, model)
    return model


def _forward(model: Any, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> dict[str, Any]:
    given = {"attention_mask": attention_mask, "use_cache": False}
    if _reads_the_end_token(model):
        head, is_read = model.classification_head, input_ids == model.config.eos_token_id
        given |= {"decoder_input_ids": model._shift_right(input_ids)} if hasattr(model, "_shift_right") else {}
    else:
        head, is_read = model.score, attention_mask != 0
        given |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
    counts = is_read.long().cumsum(1)
    is_last = is_read & (counts == counts[:, -1:])
    return {"logits": head(model.base_model(input_ids, **given)[0].masked_fill(~is_last[..., None], 0).sum(1))}
