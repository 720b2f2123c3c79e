"""A Transformers model's tensors under llama.cpp's names, and in its order of rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from ..weights import Weight
from .architectures import Architecture, head_size, rope_factors


class Entry(NamedTuple):
    """One tensor of the file: the `rows` of `source` taken as a matrix, or else all of it."""

    name: str
    source: Tensor | Weight
    shape: tuple[int, ...]
    rows: Tensor | None = None

    @property
    def is_float32(self) -> bool:
        """Whether llama.cpp wants it so: it is a vector, or it routes tokens to experts."""
        return len(self.shape) == 1 or "ffn_gate_inp" in self.name


def entries(
    tensors: dict[str, Tensor | Weight], config: Any, architecture: Architecture
) -> Iterator[Entry]:
    """Yield the file's tensors, given those of a causal language model by their usual names."""
    (arch,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)

    def renamed(key: str) -> str:
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if name is None or (name.endswith(".bias") and name.split(".")[-2] not in biases):
            raise ValueError(
                f"{key}: llama.cpp's {architecture.name} has no such tensor; export this model to "
                "'onnx' or 'compressed-tensors'."
            )
        return name

    biases = architecture.biases
    for key, source in _without_tied_head(tensors, architecture).items():
        shape = tuple(source.layer.weight_shape if isinstance(source, Weight) else source.shape)
        if key.endswith(".experts.gate_up_proj"):
            halves = torch.arange(shape[0] * shape[1]).view(shape[0], 2, -1).unbind(1)
            for part, rows in zip(("gate", "up"), halves, strict=True):
                name = renamed(key.replace("gate_up_proj", f"{part}_proj.weight"))
                yield Entry(name, source, (*rows.shape, shape[2]), rows.flatten())
            continue
        name = renamed(f"{key}.weight" if key.endswith(".experts.down_proj") else key)
        if architecture.name == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # Transformers rotates a head's two halves against each other, llama.cpp neighbours.
            rows = torch.arange(shape[0]).view(-1, 2, head_size(config) // 2).mT.flatten()
            yield Entry(name, source, shape, rows)
        elif "gemma" in architecture.name and key.endswith("norm.weight"):
            assert isinstance(source, Tensor)
            yield Entry(name, source.float() + 1, shape)  # as Gemma's norm does in each call
        else:
            yield Entry(name, source, shape[-1:] if "ffn_gate_inp_shexp" in name else shape)
    if (factors := rope_factors(config)) is not None:
        yield Entry("rope_freqs.weight", factors, tuple(factors.shape))


def _without_tied_head(
    tensors: dict[str, Tensor | Weight], architecture: Architecture
) -> dict[str, Tensor | Weight]:
    """Leave out an output head for which llama.cpp will use the embedding."""
    is_tied = tensors["lm_head.weight"] is tensors["model.embed_tokens.weight"]
    if architecture.name in ("gemma", "gemma2") and not is_tied:
        raise ValueError(
            f"lm_head: llama.cpp's {architecture.name} always uses the embedding as its head; tie "
            "the two, or export this model to 'onnx' or 'compressed-tensors'."
        )
    needs_head = not is_tied or architecture.name == "qwen2moe"
    return {key: t for key, t in tensors.items() if needs_head or key != "lm_head.weight"}
