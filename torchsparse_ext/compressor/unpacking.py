"""Turns packed layers back into plain ones."""

from typing import TypeVar, cast

import torch
from torch import nn

from ..fusion import unfuse_blocks
from ..model.rollback import rolled_back_on_error
from ..model.ties import find_ties
from ..nn import PackedLayer
from ..nn.convert import borrowers, update_fused_paths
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
        for module in list(model.modules()):
            for key, (name, layer) in borrowers(module).items():
                if "weight" in layer._parameters:  # it took the parameter when it was packed
                    module._parameters[key] = layer._parameters["weight"]
                    del module._modules[name]
        unfuse_blocks(model)
        update_fused_paths(model)
    release_freed_memory()
    return model
