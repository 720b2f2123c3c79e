"""The compression that is safe for each kind of model, with no measurement."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..nn.kind import matrix_of
from .roles import Roles
from .settings import Plan, Setting

# On SmolLM2-135M, groups of 32 take 6% more memory than groups of 64 and are much more accurate.
GROUP_SIZE = 32
BY_ROW = Setting(bits=8, activation_bits=8)  # the fastest dense form, and nearly exact
# For the embedding and the head. Rounding the head's inputs costs GPT-2 a tenth of its perplexity.
IN_GROUPS = Setting(bits=8, group_size=GROUP_SIZE)
_EARLY_SHARE = 0.07  # of the weights; in ResNet-50, the first two of four stages


@dataclass(frozen=True)
class Choices:
    """What the user has fixed. None leaves it to the defaults, or to the search."""

    bits: int | None = None
    group_size: int | None = None
    sparsity: float | None = None
    pattern: str = "unstructured"
    embedding_bits: int | None = None
    activation_bits: int | None = None

    def for_body(self, setting: Setting) -> Setting:
        """Return a setting for a layer of the blocks, changed to agree with these choices."""
        changes: dict[str, Any] = {}
        if self.sparsity is not None:
            changes |= {"sparsity": self.sparsity, "pattern": self.pattern}
        if self.activation_bits is not None:
            changes["activation_bits"] = self.activation_bits
        elif self.bits == 0:
            changes["activation_bits"] = 0
        return replace(self._with_bits(setting, self.bits), **changes)

    def for_ends(self, setting: Setting) -> Setting:
        """Return the same for the embedding and the head, whose inputs are 8-bit or floats."""
        setting = self._with_bits(setting, self.embedding_bits)
        rounds_inputs = setting.bits and self.for_body(BY_ROW).activation_bits
        return setting if rounds_inputs else replace(setting, activation_bits=0)

    def for_others(self, setting: Setting) -> Setting:
        """Return the same for another large layer. It keeps floats if the blocks or the ends do."""
        return (
            Setting() if 0 in (self.bits, self.embedding_bits) else self._with_bits(setting, None)
        )

    def _with_bits(self, setting: Setting, bits: int | None) -> Setting:
        bits, size = setting.bits if bits is None else bits, setting.group_size
        if bits != setting.bits:
            size = None if bits == 8 else size or GROUP_SIZE
        return replace(setting, bits=bits, group_size=(self.group_size or size) if bits else None)


def default_plan(roles: Roles, choices: Choices, is_calibrated: bool) -> Plan:
    """Return 4 bits for a causal language model, and 8 for any other, with 8-bit activations.

    Generation waits on memory, so fewer bits make it faster. Any other model multiplies many rows
    at once, gains no speed below 8 bits, and may lose most of its accuracy there, as ResNet does.
    """
    body = replace(BY_ROW, bits=4, group_size=GROUP_SIZE) if roles.is_causal_lm else BY_ROW
    body, ends = choices.for_body(body), choices.for_ends(IN_GROUPS)
    if roles.obstacle and body != Setting():
        raise ValueError(f"{roles.obstacle}; name the layers to compress in a recipe.")
    # A few recordings are too little to round a speech model by, but pruning cannot do without.
    is_calibrated &= bool(body.sparsity) or not roles.reads_sound
    plan = dict.fromkeys(roles.body, replace(body, is_calibrated=is_calibrated))
    if choices.bits is None and not body.sparsity:
        plan |= _for_convolutions(roles, plan, choices)
    others = choices.for_others(IN_GROUPS)
    return plan | dict.fromkeys(roles.ends, ends) | dict.fromkeys(roles.others, others)


def _for_convolutions(roles: Roles, plan: Plan, choices: Choices) -> Plan:
    """Leave an image model's first convolutions as floats, and give the rest small groups.

    The first hold few of the weights and cause most of the loss: on ResNet-50, this divides the KL
    divergence by 90.
    """
    layers = {name: roles.ties[name].layers[0] for name in plan}
    sizes = {name: matrix_of(layer).numel() for name, layer in layers.items()}
    early, size = (
        Setting(activation_bits=choices.activation_bits or 0),
        choices.group_size or GROUP_SIZE,
    )
    left, changed = _EARLY_SHARE * sum(sizes.values()), {}
    for name, layer in layers.items():
        left -= sizes[name]
        if isinstance(layer, nn.Conv2d):
            changed[name] = early if left > 0 else replace(plan[name], group_size=size)
    return changed
