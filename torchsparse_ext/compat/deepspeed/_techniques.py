"""DeepSpeed's six compression techniques, and the base class of the transforms that run them."""

from typing import Any, NamedTuple

from torch import nn

from ...nn.kind import Kind
from ...nn.kinds.conv import CONV2D
from ...nn.kinds.embedding import EMBEDDING
from ...nn.kinds.linear import LINEAR
from .._base_classes import KeylessTransform

MADE_BY = "torchsparse_ext.compat.deepspeed.init_compression"

WEIGHTS, ACTIVATIONS = "weight_quantization", "activation_quantization"
SPARSE, ROWS, HEADS, CHANNELS = "sparse_pruning", "row_pruning", "head_pruning", "channel_pruning"


class Technique(NamedTuple):
    slot: str  # the attribute of a training layer that holds the transform
    kinds: tuple[Kind, ...]  # the layers that it applies to
    scores: str = ""  # DeepSpeed's name for the parameter that the method topk trains
    pattern: str = ""  # the name of its structured pattern, if it has one


# In the order in which DeepSpeed applies them.
TECHNIQUES = {
    WEIGHTS: Technique("quantization", (LINEAR, CONV2D, EMBEDDING)),
    ACTIVATIONS: Technique("activation_quantizer", (LINEAR, CONV2D)),
    SPARSE: Technique("pruning", (LINEAR, CONV2D), "sparse_mask_scores"),
    ROWS: Technique("output_pruning", (LINEAR,), "row_mask_scores", "rows"),
    HEADS: Technique("input_pruning", (LINEAR,), "head_pruning_scores", "heads"),
    CHANNELS: Technique("output_pruning", (CONV2D,), "channel_mask_scores", "channels"),
}


class TechniqueTransform(KeylessTransform):
    """Runs one technique on one layer. It is disabled until the scheduler reaches `offset`."""

    enabled = False
    made_by: str | None = MADE_BY
    technique: str
    options: dict[str, Any]  # the group's parameters and the shared ones

    def prepare_(self, technique: str, options: dict[str, Any]) -> None:
        self.technique, self.options = technique, dict(options)
        self.omit_from_state_dict_("mask", "bits", "float_share", "noise")

    @property
    def offset(self) -> int:
        return int(self.options.get("schedule_offset", 0))

    def enable_(self) -> None:
        self.enabled = True


def transform_for(module: nn.Module, technique: str) -> Any:
    """Return the transform that runs `technique` on the module, or None."""
    found = getattr(module, TECHNIQUES[technique].slot, None)
    return found if isinstance(found, TechniqueTransform) and found.technique == technique else None


def technique_transforms(model: nn.Module) -> list[TechniqueTransform]:
    """Return the model's technique transforms, without any `QuantAct` that was added by hand."""
    transforms = (module for module in model.modules() if isinstance(module, TechniqueTransform))
    return [transform for transform in transforms if hasattr(transform, "technique")]
