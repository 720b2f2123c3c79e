"""Turns packed layers back into plain ones."""

from typing import TypeVar, cast

import torch
from torch import nn

from ..fusion import unfuse_blocks
from ..model.rollback import rolled_back_on_error
from ..model.ties import find_ties
from ..nn import PackedLayer
from ..nn.convert import update_fused_paths
from ..nn.kinds.attention import is_attention
from ..nn.projection import PROJECTIONS
from ..utils.errors import located, warn
from ..utils.memory import release_freed_memory

Model = TypeVar("Model", bound=nn.Module)


def unpack(model: Model) -> Model:
    """Turn every packed layer into a plain one with the decoded weight, in place. Ties are kept.

    The weights are trainable, except under a PEFT adapter.
    """
    ties = [tie for tie in find_ties(model) if isinstance(tie.layers[0], PackedLayer)]
    members = [item for tie in ties for item in tie.members.items()]
    if rounding := [name for name, layer in members if layer.activation_quantizer is not None]:
        warn(
            f"{rounding[0] or 'the model'}: a plain layer does not quantize its input, so the "
            "outputs will differ a little from the packed model's."
        )
    with rolled_back_on_error(model), torch.inference_mode(False):
        for tie in ties:
            is_trainable = not any(name.endswith(".base_layer") for name in tie.members)
            first = cast(PackedLayer, tie.layers[0])
            with located(tie.name):
                first.packed_weight.check_has_values()
            first._unpack_(nn.Parameter(first._decoded(), is_trainable))
        for attention in filter(is_attention, list(model.modules())):
            for name in PROJECTIONS:
                if type(attention._modules.get(name)) is nn.Linear:
                    projection = attention._modules.pop(name)
                    attention.register_parameter(f"{name}_weight", projection.weight)  # type: ignore[arg-type, union-attr]
        unfuse_blocks(model)
        update_fused_paths(model)
    release_freed_memory()
    return model
