"""Translates a DeepSpeed config into a recipe for `compress`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ...rules.recipe import RECIPE_VERSION, read_recipe
from .._checks import require
from ._quantizers import MAX_BITS
from ._selection import groups_in_use
from ._techniques import ACTIVATIONS, HEADS, SPARSE, TECHNIQUES, WEIGHTS
from .config import Config, as_patterns, get_compression_config, is_snip, read_layer_reduction

_CRITERIA = {"l1": "magnitude", "topk": "movement"}


def to_recipe(deepspeed_config: Config) -> dict[str, Any]:
    """Return a recipe, as plain data, with the config's techniques, layers, targets and offsets.

    It uses this library's grids and counts, so results are close to DeepSpeed's but not equal.
    """
    config, rules = get_compression_config(deepspeed_config), list[dict[str, Any]]()
    if (reduction := config["layer_reduction"])["enabled"]:
        stack, layers, _ = read_layer_reduction(reduction)
        rules.append({"type": "keep_layers", "targets": f"^{re.escape(stack)}$", "layers": layers})
    for technique, options, pattern, related in groups_in_use(config):
        rule = {"type": "", "targets": pattern, "schedule": {"start": options["schedule_offset"]}}
        if technique == WEIGHTS:
            rules.append(rule | _quantize(options))
        elif technique == ACTIVATIONS:
            rules.append(rule | _quantize_activations(options))
        else:
            rules.append(rule | _prune(technique, options, related))
    if is_snip(config):
        rules.append(_snip(config[SPARSE]["shared_parameters"]))
    require(rules, "The config enables no compression, so its recipe would be empty.")
    recipe = {"version": RECIPE_VERSION, "rules": rules}
    read_recipe(recipe)  # raises for options that recipes lack, such as 16 bits
    return recipe


def _sparsity(options: Mapping[str, Any]) -> float:
    return round(1 - options["dense_ratio"], 12)


def _quantize(options: Mapping[str, Any]) -> dict[str, Any]:
    first, bits = options["start_bits"], options["target_bits"]
    rule = {"type": "quantize", "bits": bits, "group_size": None, "rounding": options["rounding"]}
    rule["symmetric"] = options["quantization_type"] == "symmetric"
    if options["quantize_weight_in_forward"]:
        return rule
    require(
        bits <= first <= MAX_BITS,
        f"{WEIGHTS}: start_bits must be from target_bits ({bits}) to {MAX_BITS}, found {first}.",
    )
    if first > bits:
        start, reductions = options["schedule_offset"], first - bits
        end = start + max(options["quantization_period"] * 2 ** (reductions - 1), reductions)
        rule["schedule"] = {"start": start, "end": end, "initial": min(first, 8)}
    if options["fp16_mixed_quantize"] and options["quantize_change_ratio"]:
        rule["blend"] = math.ceil(1 / options["quantize_change_ratio"] - 1e-9)
    return rule


def _quantize_activations(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "type": "quantize_activations",
        "bits": options["bits"],
        "static": options["range_calibration"] == "static",
        "symmetric": options["quantization_type"] == "symmetric",
    }


def _prune(technique: str, options: Mapping[str, Any], related: list[str]) -> dict[str, Any]:
    criterion = _CRITERIA[options["method"]]
    rule = {"type": "prune", "sparsity": _sparsity(options), "criterion": criterion}
    if pattern := TECHNIQUES[technique].pattern:
        count = {"count": options["num_heads"]} if technique == HEADS else {}
        rule["pattern"] = {"type": pattern, "dependents": related, **count}
    return rule


def _snip(options: Mapping[str, Any]) -> dict[str, Any]:
    pattern: Any = options["block_pattern"]
    require(pattern != "channelx1", "block_pattern 'channelx1' has no counterpart in a recipe.")
    if pattern == "1xchannel":
        pattern = {"type": "rows", "dependents": []}
    elif match := re.fullmatch(r"(\d+):(\d+)", pattern):  # DeepSpeed removes N; recipes keep N
        pattern = f"{int(match[2]) - int(match[1])}:{match[2]}"
    start, stride = options["schedule_offset"], options["schedule_offset_stride"]
    end = start + (options["schedule_offset_end"] - start) // stride * stride
    return {
        "type": "prune",
        "targets": ".*",
        "exclude": [{"class": "Embedding"}, *as_patterns(options["excluded_modules"])],
        "sparsity": _sparsity(options),
        "criterion": "snip_momentum",
        "pattern": pattern,
        "scope": "global",
        "schedule": {"start": start, "end": end, "every": stride, "curve": "exponential"},
    }
