"""The inputs of the graph: an example's tensors with their names, or made up from a config."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...model.batches import arguments_of
from ...model.modules import is_pretrained

# Sizes that nothing in a model is likely to share, so that tracing does not take them for its own.
_BATCH, _LENGTH, _TARGET_LENGTH, _SAMPLES = 3, 7, 5, 4000


def example_call(model: nn.Module, example: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments and keywords to trace the model with."""
    if example is None and not is_pretrained(model):
        raise ValueError(
            f"ONNX traces {type(model).__name__} on an input; pass one batch as `example`."
        )
    args, kwargs = ([], _made_up(model)) if example is None else arguments_of(model, example)
    if is_pretrained(model):
        kwargs = {name: value for name, value in kwargs.items() if name != "labels"}
        parameters = inspect.signature(model.forward).parameters
        kwargs |= {"use_cache": False} if "use_cache" in parameters else {}
    return args, kwargs


def _made_up(model: Any) -> dict[str, Tensor]:
    """Return what the model's tokenizer or processor would give it."""
    config, main = model.config, model.main_input_name
    takes, inputs = inspect.signature(model.forward).parameters, {}
    if main == "input_ids":
        is_choice = type(model).__name__.endswith("ForMultipleChoice")
        shape = (_BATCH, 2, _LENGTH) if is_choice else (_BATCH, _LENGTH)
        names = ["input_ids", "attention_mask"]
        names += ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        inputs = {name: torch.ones(shape, dtype=torch.int64) for name in names if name in takes}
    # A model that writes text runs without an image, and one like CLIP does not.
    if main == "pixel_values" or ("pixel_values" in takes and not model.can_generate()):
        inputs["pixel_values"] = _image(config)
    elif main == "input_values":
        inputs[main] = torch.zeros(_BATCH, _SAMPLES)
    elif main == "input_features" and config.model_type == "whisper":
        inputs[main] = torch.zeros(_BATCH, config.num_mel_bins, 2 * config.max_source_positions)
    if not inputs:
        raise ValueError(
            f"The shape of {type(model).__name__}'s {main} is not known; pass one batch as "
            "`example`, in Python."
        )
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.ones(_BATCH, _TARGET_LENGTH, dtype=torch.int64)
    return inputs


def _image(config: Any) -> Tensor:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(vision, "image_size", 224)
    height, width = (size, size) if isinstance(size, int) else size
    return torch.zeros(_BATCH + 2, getattr(vision, "num_channels", 3), height, width)


def named_leaves(value: Any, name: str) -> dict[str, Tensor]:
    """Return the tensors in nested dicts, lists and tuples, named by the way to each."""
    if isinstance(value, Tensor):
        return {name: value}
    if not isinstance(value, Mapping | list | tuple):
        return {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    found = (named_leaves(item, f"{name}_{key}" if name else str(key)) for key, item in items)
    return {path: tensor for leaves in found for path, tensor in leaves.items()}


def input_names(model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> list[str]:
    """Name each tensor of a call by the parameter of `forward` that takes it."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"input_{place}" for place in range(len(names), len(args))]
    return list(named_leaves(dict(zip(names, args, strict=False)) | kwargs, ""))
