"""Turns the flags of the `compress` command into rules."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from torch import nn

from ..model.blocks import find_blocks
from ..model.ties import find_ties
from ..nn.kind import kind_of
from ..pruning import check_sparsity, parse_pattern
from ..rules import Prune, Quantize, QuantizeActivations, Rule
from ..utils.errors import located
from ..utils.text import parse_percentage

# On SmolLM2-135M, groups of 32 take 6% more memory than groups of 64 and are much more accurate.
BITS, GROUP_SIZE, EMBEDDING_BITS, ACTIVATION_BITS = 4, 32, 8, 8


@dataclass(frozen=True)
class Flags:
    """The values of the flags that select a compression. None means that a flag was not given."""

    bits: int | None
    group_size: int | None
    sparsity: str | None
    embedding_bits: int | None
    activation_bits: int | None

    def __post_init__(self) -> None:
        if self.activation_bits == 1:
            raise ValueError("--activation-bits: give 2 to 8, or 0 to keep floats; found 1.")
        if not (self._pruning() or self.activation_bits) and self.bits == self.embedding_bits == 0:
            raise ValueError("these flags leave nothing to do; give --bits or --sparsity.")

    @property
    def given(self) -> list[str]:
        """The names of the flags that were given, as typed on the command line."""
        names = [field.name for field in fields(self) if getattr(self, field.name) is not None]
        return [f"--{name.replace('_', '-')}" for name in names]

    def rules(self, model: nn.Module, calibrated: bool) -> list[Rule]:
        """Return the rules for `model`. With calibration data, they are fitted to it."""
        bits = BITS if self.bits is None else self.bits
        embedding_bits = EMBEDDING_BITS if self.embedding_bits is None else self.embedding_bits
        is_causal, activation_bits = _is_causal_lm(model), self.activation_bits
        if activation_bits is None and is_causal and bits:
            activation_bits = ACTIVATION_BITS
        obstacles = {name: tie.obstacle for tie in find_ties(model) for name in tie.members}
        pruning, rules = self._pruning(), list[Rule]()
        if pruning or bits or activation_bits:
            blocks = _layers_in_blocks(model, obstacles)
        if pruning:
            criterion = "refit" if calibrated else "magnitude"
            rules.append(Prune(blocks, **pruning, criterion=criterion))
        if bits:
            rounding = "nearest" if not calibrated else "refit" if is_causal else "gptq"
            rules.append(self._quantize(blocks, bits, rounding, is_causal))
        if activation_bits:
            rules.append(QuantizeActivations(blocks, activation_bits, symmetric=not is_causal))
        ends = [name for name in _embeddings(model) if not obstacles[name]]
        if embedding_bits and ends:
            rules.append(self._quantize_ends(_exactly(ends), embedding_bits, is_causal))
            heads = [n for n in ends if not isinstance(model.get_submodule(n), nn.Embedding)]
            if is_causal and activation_bits and heads:
                rules.append(QuantizeActivations(_exactly(heads), ACTIVATION_BITS, symmetric=False))
        elif self.embedding_bits or not rules:
            raise ValueError(
                f"{type(model).__name__} has no token embedding that can be compressed; "
                "leave --embedding-bits out, and give --bits or --sparsity."
            )
        return rules

    def _quantize(self, targets: list[str], bits: int, rounding: str, is_causal: bool) -> Quantize:
        """Return a rule on the full-range grid, or else one that is asymmetric from 2 to 7 bits.

        Rounded to nearest, the asymmetric grid is the more accurate. But at 4 bits, the full range
        is all that GGUF's Q4_0 can hold.
        """
        rule = partial(
            Quantize, targets, bits, group_size=self.group_size or GROUP_SIZE, rounding=rounding
        )
        if is_causal and (bits == 4 or (bits > 1 and rounding == "refit")):
            return rule(grid="full_range")
        return rule(symmetric=bits in (1, 8))

    def _quantize_ends(self, targets: list[str], bits: int, is_causal: bool) -> Quantize:
        """Return the rule for the embedding and the head. One scale a row is the fastest."""
        if is_causal and bits == 8 and self.group_size is None:
            return Quantize(targets, bits, group_size=None)
        return self._quantize(targets, bits, "nearest", is_causal)

    def _pruning(self) -> dict[str, Any]:
        """Parse --sparsity into keyword arguments of `Prune`; empty if nothing is pruned."""
        if self.sparsity is None:
            return {}
        with located("--sparsity"):
            if ":" in self.sparsity:
                return {"pattern": parse_pattern(self.sparsity)}
            try:
                sparsity = parse_percentage(self.sparsity)
                sparsity = float(self.sparsity) if sparsity is None else sparsity
            except ValueError:
                raise ValueError(f"write it as 0.5, 50% or 2:4, found {self.sparsity!r}") from None
            check_sparsity("it", sparsity, parse_pattern("unstructured"))
        return {"sparsity": sparsity} if sparsity else {}


def _is_causal_lm(model: Any) -> bool:
    """Return whether `model` continues a text, as a decoder with no encoder does."""
    reads_text = model.main_input_name == "input_ids"
    return reads_text and model.can_generate() and not model.config.is_encoder_decoder


def _layers_in_blocks(model: nn.Module, obstacles: Mapping[str, str | None]) -> list[str]:
    """Return regular expressions for the linear layers and convolutions of the repeated blocks."""
    names = [
        name
        for block in find_blocks(model)
        for name, module in model.get_submodule(block).named_modules(prefix=block)
        if kind_of(module) is not None and not isinstance(module, nn.Embedding)
    ]
    if not names:
        raise ValueError(
            f"{type(model).__name__} has no repeated blocks for the flags to select; "
            "name its layers in a --recipe."
        )
    if all(map(obstacles.get, names)):
        raise ValueError(
            f"no layer in the blocks of {type(model).__name__} can be compressed: "
            f"{names[0]}: {obstacles[names[0]]}."
        )
    return list(dict.fromkeys(map(_regex_for, names)))


def _embeddings(model: Any) -> list[str]:
    """Return the names of the token embedding and the output head; an image model has neither."""
    if model.main_input_name != "input_ids":
        return []
    try:
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
    except NotImplementedError:  # a multimodal model, such as CLIP
        return []
    return [name for name, m in model.named_modules() if m in ends and kind_of(m)]


def _exactly(names: list[str]) -> list[str]:
    return [f"^{re.escape(name)}$" for name in names]


def _regex_for(name: str) -> str:
    """Return a regular expression that matches this layer in every block."""
    parts = (r"\d+" if part.isdigit() else re.escape(part) for part in name.split("."))
    return "^" + r"\.".join(parts) + "$"
