"""Brings the weights that Accelerate has offloaded back into a model."""

from collections import defaultdict
from typing import Any

from torch import nn

from ..utils.errors import warn
from ..utils.module_attributes import is_offloaded, set_class


def load_offloaded_(model: Any) -> None:
    """If any weight is offloaded, put the whole model on the CPU, without Accelerate's hooks.

    Masks and packed weights cannot be offloaded, as Accelerate finds each tensor by its old name.
    """
    if not (offloaded := list(filter(is_offloaded, model.modules()))):
        return
    from accelerate.hooks import remove_hook_from_module
    from accelerate.utils import align_module_device

    ties = defaultdict(list)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            ties[id(parameter)].append((module, name))
    loaded: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = []
    devices = set()
    for module in offloaded:
        hooks = getattr(module._hf_hook, "hooks", [module._hf_hook])
        hook = module._hf_hook = next(hook for hook in hooks if getattr(hook, "offload", False))
        devices.add(str(hook.execution_device))
        with align_module_device(module, "cpu"):
            parts = module.modules() if hook.place_submodules else [module]
            loaded += [(part, dict(part._parameters), dict(part._buffers)) for part in parts]
    for module in model.modules():
        remove_hook_from_module(module)
        set_class(module, type(module))  # drops the `forward` that Accelerate leaves on it
    for module, parameters, buffers in loaded:
        module._parameters.update(parameters)
        module._buffers.update(buffers)
    for (first, first_name), *others in ties.values():
        for module, name in others:
            module._parameters[name] = first._parameters[first_name]
    vars(model).pop("hf_device_map", None)
    if hasattr(model.to("cpu"), "tie_weights"):  # each call of an offloaded layer undoes its ties
        model.tie_weights()
    if devices != {"cpu"}:
        warn("The model was offloaded, and is now all on the CPU; move it once it is packed.")
