"""Turns the flags of the `compress` command into rules."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from torch import nn

from ..pruning import check_sparsity, parse_pattern
from ..rules import Prune, Quantize, QuantizeActivations, Rule
from ..utils.errors import located
from ..utils.text import parse_percentage
from .layer_roles import LayerRoles

# On SmolLM2-135M, groups of 32 take 6% more memory than groups of 64 and are much more accurate.
BITS, GROUP_SIZE, EMBEDDING_BITS, ACTIVATION_BITS = 4, 32, 8, 8
SPEECH_BITS = OTHER_BITS = 8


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
        roles, is_causal = LayerRoles(model), _is_causal_lm(model)
        is_speech = model.main_input_name in ("input_features", "input_values")
        bits = (SPEECH_BITS if is_speech else BITS) if self.bits is None else self.bits
        embedding_bits = EMBEDDING_BITS if self.embedding_bits is None else self.embedding_bits
        is_for_integers, activation_bits = is_causal or is_speech, self.activation_bits
        if activation_bits is None and is_for_integers and bits:
            activation_bits = ACTIVATION_BITS
        pruning, rules = self._pruning(), list[Rule]()
        if pruning or bits or activation_bits:
            blocks = roles.targets(names := roles.in_blocks())
        if pruning:
            criterion = "refit" if calibrated else "magnitude"
            rules.append(Prune(blocks, **pruning, criterion=criterion))
        rounding = "nearest" if not calibrated else "refit" if is_causal else "gptq"
        if is_speech and bits == 8 and self.group_size is None:  # one scale a row is the fastest
            rules.append(Quantize(blocks, bits, group_size=None))
        elif bits:
            rules.append(self._quantize(blocks, bits, rounding, is_causal))
        if activation_bits:
            # One range for a whole recording is too coarse for the convolutions that read it.
            rounded = [n for n in names if not isinstance(roles.layers[n], nn.Conv1d)] or names
            symmetric = not is_for_integers
            rules.append(
                QuantizeActivations(roles.targets(rounded), activation_bits, symmetric=symmetric)
            )
        if embedding_bits and roles.ends:
            rules.append(
                self._quantize(roles.targets(roles.ends), embedding_bits, "nearest", is_causal)
            )
        elif self.embedding_bits or not rules:
            raise ValueError(
                f"{type(model).__name__} has no token embedding that can be compressed; "
                "leave --embedding-bits out, and give --bits or --sparsity."
            )
        if bits and embedding_bits and roles.others:
            rules.append(
                self._quantize(roles.targets(roles.others), OTHER_BITS, "nearest", is_causal)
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
