"""Cuts the calibration text into passages, each a batch of token ids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Batch = dict[str, Tensor]

_CHARACTERS_PER_TOKEN = 4  # typical of prose; it only decides how many passages there are
_HELD_OUT = 4


class Passages(NamedTuple):
    calibration: list[Batch]
    held_out: list[Batch]  # for measuring perplexity; empty if the text is short


def cut_passages(text: str, tokenizer: Any, model: Any, samples: int, length: int) -> Passages:
    """Tokenize passages spread evenly over `text`, so that a long file is never tokenized whole."""
    if tokenizer is None or model.main_input_name != "input_ids":
        raise ValueError(
            "the model has no tokenizer or does not read text; leave --calibration out"
        )
    positions = getattr(model.config, "max_position_embeddings", None) or length
    length = min(length, tokenizer.model_max_length, positions if positions > 0 else length)
    count = max(1, min(samples + _HELD_OUT, len(text) // (_CHARACTERS_PER_TOKEN * length)))
    stride, batches = len(text) // count, []
    for start in range(0, count * stride, stride):
        passage = text[start : start + min(stride, 4 * _CHARACTERS_PER_TOKEN * length)]
        ids = tokenizer(passage, truncation=True, max_length=length, return_tensors="pt").input_ids
        if ids.shape[1] > 1:
            batches.append(as_batch(model, ids))
    if not batches:
        raise ValueError("it is too short to calibrate on; give a few pages of text")
    _check_runs(model, batches[0])
    spare = min(_HELD_OUT, max(len(batches) - samples, len(batches) // 5))
    places = [part * len(batches) // spare - 1 for part in range(spare, 0, -1)]
    held_out = [batches.pop(place) for place in places]
    return Passages(batches, held_out)


def as_batch(model: Any, ids: Tensor) -> Batch:
    """Return the model's keyword arguments. An encoder-decoder gets `ids` on both sides."""
    names = ["input_ids", *["decoder_input_ids"] * bool(model.config.is_encoder_decoder)]
    return dict.fromkeys(names, ids.to(model.device))


@torch.no_grad()
def _check_runs(model: Any, batch: Batch) -> None:
    try:
        model(**batch)
    except Exception as error:  # a model that needs other inputs can raise anything
        raise ValueError(
            f"{type(model).__name__} does not run on text alone ({error}); "
            "leave --calibration out, or calibrate it in Python"
        ) from None
