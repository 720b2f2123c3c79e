"""Where a `device_map` puts packed weights, and how much room it must leave for them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...formats import Encoding, Panels

DeviceMap = Mapping[str, Any]  # from the names of modules or parameters to devices


def check_device_map(device_map: DeviceMap) -> None:
    """Raise if Accelerate would offload: it finds each tensor by a name that packing changes."""
    places = {str(place) for place in device_map.values()}
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError(
            f"A compressed model cannot be offloaded, and device_map spreads it over "
            f"{', '.join(sorted(places))}; give it more GPU memory with max_memory, name only "
            "GPUs, or use device_map='cpu'."
        )


def bytes_per_weight(e: Encoding, dtype: torch.dtype) -> float:
    """Return what a packed weight takes on a GPU, which stores its zeros too."""
    return Panels(e).offsets["end"] / (e.rows * e.cols) if e.bits else dtype.itemsize


def device_of(device_map: DeviceMap, keys: list[str]) -> torch.device:
    """Return the device for the packed weight that replaces these tied parameters."""
    devices = {key: _device_of_key(device_map, key) for key in keys}
    for key, device in devices.items():
        if device != devices[keys[0]]:
            raise ValueError(
                f"device_map puts it on {devices[keys[0]]}, and {key}, which is tied to it, on "
                f"{device}; give them one device"
            )
    return devices[keys[0]]


def _device_of_key(device_map: DeviceMap, key: str) -> torch.device:
    name = key
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    if name not in device_map:
        raise ValueError(f"device_map gives no device for {key}; add it, or a module above it")
    return torch.empty(0, device=device_map[name]).device  # which turns "cuda" into "cuda:0"


def hook_bare_blocks(model: Any, device_map: DeviceMap) -> None:
    """Have inputs moved to each block in a list that `device_map` names.

    Accelerate has done so only for blocks with a tensor of their own, which packed ones may lack.
    """
    if len(set(device_map.values())) == 1:
        return
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    for name, blocks in model.named_modules():
        is_list = name in device_map and isinstance(blocks, nn.ModuleList | nn.ModuleDict)
        for block in blocks.children() if is_list else ():
            if not hasattr(block, "_hf_hook"):
                hook = AlignDevicesHook(
                    device_map[name], skip_keys=model._skip_keys_device_placement
                )
                add_hook_to_module(block, hook)
