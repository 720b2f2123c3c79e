"""`deepspeed.compression.config`: reads and checks the `compression_training` block."""

import copy
import difflib
import json
import os
import re
from collections.abc import Collection, Mapping, Set
from numbers import Integral, Real
from typing import Any

from ...rules.recipe import MAX_BYTES, without_duplicates
from ...utils.errors import located
from ...utils.text import read_text
from .._checks import ConfigError, require, warn_of_unknown_keys
from ._techniques import ACTIVATIONS, CHANNELS, HEADS, ROWS, SPARSE, TECHNIQUES, WEIGHTS

__all__ = ["get_compression_config"]

Config = Mapping[str, Any] | str | os.PathLike[str]

BLOCK = "compression_training"

_TYPES = ("symmetric", "asymmetric")

# The default of each shared parameter but `enabled`. A tuple lists the choices, the default first.
_SHARED: dict[str, dict[str, Any]] = {
    WEIGHTS: {
        "quantizer_kernel": False,
        "schedule_offset": 0,
        "quantize_groups": 1,
        "quantize_verbose": False,
        "quantization_type": _TYPES,
        "quantize_weight_in_forward": False,
        "rounding": ("nearest", "stochastic"),
    },
    ACTIVATIONS: {
        "quantization_type": _TYPES,
        "range_calibration": ("dynamic", "static"),
        "schedule_offset": 1000,
    },
    SPARSE: {"method": ("l1", "topk", "snip_momentum"), "schedule_offset": 1000},
    ROWS: {"method": ("l1", "topk"), "schedule_offset": 1000},
    HEADS: {"method": ("topk", "l1"), "schedule_offset": 1000},
    CHANNELS: {"method": ("l1", "topk"), "schedule_offset": 1000},
}

# The parameters that each group must give, and the defaults of its others.
_NEEDED: dict[str, tuple[str, ...]] = dict.fromkeys(TECHNIQUES, ("dense_ratio",))
_NEEDED |= {WEIGHTS: ("start_bits", "target_bits"), ACTIVATIONS: ("bits",)}
_GROUP_DEFAULTS = {WEIGHTS: {"quantization_period": 1}}

_SNIP = {
    "block_pattern": "4x1",
    "dense_ratio": 0.1,
    "schedule_offset_stride": 1,
    "excluded_modules": [],
}
_BLEND = {"enabled": False, "quantize_change_ratio": 0.001}
_REDUCTION = ("keep_number_layer", "module_name_prefix", "teacher_layer", "other_module_name")

# The shared parameters that have no default, and the techniques that take each.
_OPTIONAL = {
    "rank_at_offset": (SPARSE, ROWS, HEADS, CHANNELS),
    "schedule_offset_end": (SPARSE,),
    "num_heads": (HEADS,),
}

# The minimum of each parameter that is a whole number.
_COUNTS = {"schedule_offset": 0, "schedule_offset_end": 0, "quantization_period": 0}
_COUNTS |= dict.fromkeys(("quantize_groups", "schedule_offset_stride", "num_heads"), 1)
_COUNTS |= dict.fromkeys(("start_bits", "target_bits", "bits"), 1)
_FLAGS = {"enabled", "rank_at_offset", *(k for k, v in _SHARED[WEIGHTS].items() if v is False)}


def _read(config: Config) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike) or not os.path.isfile(config):
        raise ValueError(f"A config must be a dict or the path of a JSON file, found {config!r}.")
    with located(os.fspath(config)):
        try:
            found = json.loads(read_text(config, MAX_BYTES), object_pairs_hook=without_duplicates)
        except json.JSONDecodeError as error:
            line = error.doc.split("\n")[error.lineno - 1 :][:1]
            raise ValueError(
                f"it is not JSON at line {error.lineno}, {''.join(line).strip()[:80]!r}; "
                "correct that, or fill it in if the file is a template"
            ) from None
        except RecursionError:
            raise ValueError("it is nested too deeply to be a DeepSpeed config") from None
        if not isinstance(found, dict):
            raise ValueError("it must hold one JSON object")
    return found


def get_compression_config(param_dict: Config) -> dict[str, Any]:
    """Return the checked settings of every technique in a DeepSpeed config, with defaults."""
    whole = _read(param_dict)
    if BLOCK not in whole:
        keys = {str(key).lower(): key for key in whole}
        strays = [*difflib.get_close_matches(BLOCK, keys, cutoff=0.8), *keys.keys() & TECHNIQUES]
        warn_of_unknown_keys("The config", [keys[key] for key in strays], [BLOCK])
    block = _section(copy.deepcopy(whole.get(BLOCK)), BLOCK, (*TECHNIQUES, "layer_reduction"))
    config = {
        technique: _read_technique(technique, block.get(technique)) for technique in TECHNIQUES
    }
    reduction = _section(block.get("layer_reduction"), "layer_reduction", ("enabled", *_REDUCTION))
    _check_values("layer_reduction", reduction)
    config["layer_reduction"] = reduction if reduction.get("enabled") else {"enabled": False}
    return config


def is_parsed(config: Any) -> bool:
    """Return whether `config` has every default, like a result of `get_compression_config`."""
    try:
        return all(
            config[technique]["shared_parameters"].keys() >= {"enabled", *defaults}
            and "different_groups" in config[technique]
            for technique, defaults in _SHARED.items()
        )
    except (KeyError, TypeError, AttributeError):
        return False


def complete_options(technique: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Check one flat dict of group and shared parameters, and return it with the defaults."""
    needed = [*_NEEDED[technique], *["num_heads"] * (technique == HEADS)]
    for key in ("enabled", *(needed if options.get("enabled") else ())):
        require(key in options, f"{technique}: {key} is missing.")
    whole = _read_shared(technique, {}) | _GROUP_DEFAULTS.get(technique, {}) | dict(options)
    _check_choices(technique, whole, _SHARED[technique])
    if isinstance(blend := whole.get("fp16_mixed_quantize"), Mapping):  # nested, as in a config
        whole |= _read_blend(technique, blend)
    _check_values(technique, whole)
    return whole


def as_patterns(patterns: Any) -> list[str]:
    """Return a list of regular expressions. A string is one pattern, and "*" matches all."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return [".*" if pattern == "*" else pattern for pattern in patterns]


def is_snip(config: Mapping[str, Any]) -> bool:
    shared = config[SPARSE]["shared_parameters"]
    return bool(shared["enabled"]) and shared["method"] == "snip_momentum"


def read_layer_reduction(reduction: Mapping[str, Any]) -> tuple[str, list[int], list[str]]:
    """Return the name of the list of blocks, the teacher's indices in it, and the other modules.

    They are checked here, since DeepSpeed does not check them when it parses a config.
    """
    for key in ("module_name_prefix", "teacher_layer"):
        require(key in reduction, f"layer_reduction: {key} is missing.")
    stack, layers = reduction["module_name_prefix"], reduction["teacher_layer"]
    others = reduction.get("other_module_name") or []
    others = [others] if isinstance(others, str) else others
    for key, is_valid, needed in (
        ("module_name_prefix", isinstance(stack, str), "a module's name"),
        ("teacher_layer", _is_list_of(layers, Integral), "a list of whole numbers"),
        ("other_module_name", _is_list_of(others, str), "a list of module names"),
    ):
        _require_value(is_valid, "layer_reduction", key, needed, reduction.get(key))
    return stack, [int(index) for index in layers], list(others)


def _is_list_of(values: Any, kind: type) -> bool:
    is_listed = isinstance(values, Collection) and not isinstance(values, str | Mapping | Set)
    return is_listed and all(isinstance(value, kind) for value in values)


def _section(value: Any, where: str, known: Any = None) -> dict[str, Any]:
    """Return a copy of one JSON object of the config, and warn of keys that are not `known`."""
    require(isinstance(value, Mapping | None), f"{where} must be a JSON object, found {value!r}.")
    if known is not None:
        warn_of_unknown_keys(where, value or {}, known)
    return dict(value or {})


def _read_technique(technique: str, given: Any) -> dict[str, Any]:
    given = _section(given, technique, ("shared_parameters", "different_groups"))
    shared = _read_shared(technique, given.get("shared_parameters"))
    where = f"{technique}.different_groups"
    groups = _section(given.get("different_groups"), where)
    groups = {
        name: _read_group(technique, f"{where}.{name}", group) for name, group in groups.items()
    }
    return {"shared_parameters": shared, "different_groups": groups}


def _read_shared(technique: str, given: Any) -> dict[str, Any]:
    where, defaults = f"{technique}.shared_parameters", {"enabled": False, **_SHARED[technique]}
    more = {WEIGHTS: ["fp16_mixed_quantize"], SPARSE: list(_SNIP)}.get(technique, [])
    optional = [key for key, techniques in _OPTIONAL.items() if technique in techniques]
    given = _section(given, where, [*defaults, *optional, *more])
    if given.get("method") == "snip_momentum":
        offset = given.get("schedule_offset", defaults["schedule_offset"])
        defaults |= copy.deepcopy(_SNIP) | {"schedule_offset_end": offset}
    shared = {key: given[key] for key in optional if key in given}
    for key, default in defaults.items():
        shared[key] = given.get(key, default[0] if isinstance(default, tuple) else default)
    _check_choices(where, shared, defaults)
    if technique == WEIGHTS:
        shared |= _read_blend(where, given.get("fp16_mixed_quantize"))
    _check_values(where, shared)
    if technique == HEADS and shared["enabled"]:
        require("num_heads" in shared, f"{where}: num_heads is missing.")
    else:
        shared.pop("num_heads", None)
    if shared.get("method") == "snip_momentum":
        require(0 < shared["dense_ratio"] < 1, f"{where}: dense_ratio must be between 0 and 1.")
        require(
            shared["schedule_offset_end"] >= shared["schedule_offset"],
            f"{where}: schedule_offset_end comes before schedule_offset.",
        )
        pattern, needed = shared["block_pattern"], "a string such as '4x1'"
        _require_value(isinstance(pattern, str), where, "block_pattern", needed, pattern)
        _check_patterns(f"{where}.excluded_modules", shared["excluded_modules"])
    return shared


def _read_blend(where: str, given: Any) -> dict[str, Any]:
    where += ".fp16_mixed_quantize"
    blend = _BLEND | _section(given, where, _BLEND)
    _check_values(where, blend)
    enabled, ratio = blend["enabled"], blend["quantize_change_ratio"]
    return {"fp16_mixed_quantize": enabled, "quantize_change_ratio": ratio}


def _read_group(technique: str, where: str, given: Any) -> dict[str, Any]:
    given = _section(given, where, ("params", "modules", "related_modules"))
    needed, defaults = _NEEDED[technique], _GROUP_DEFAULTS.get(technique, {})
    params = defaults | _section(given.get("params"), f"{where}.params", [*needed, *defaults])
    for key in needed:
        require(key in params, f"{where}.params: {key} is missing.")
    _check_values(f"{where}.params", params)
    modules, related = given.get("modules", "*"), given.get("related_modules")
    _check_patterns(f"{where}.modules", modules)
    is_list = isinstance(related, list | tuple | None)
    _require_value(is_list, where, "related_modules", "one list for each of modules", related)
    for patterns in related or ():
        _check_patterns(f"{where}.related_modules", patterns)
    return {"params": params, "modules": modules, "related_modules": related}


def _require_value(is_valid: bool, where: str, key: str, needed: str, value: Any) -> None:
    require(is_valid, f"{where}: {key} must be {needed}, found {value!r}.")


def _check_choices(where: str, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for key, choices in defaults.items():
        if isinstance(choices, tuple):
            _require_value(values[key] in choices, where, key, " or ".join(choices), values[key])


def _check_values(where: str, values: dict[str, Any]) -> None:
    """Check the numbers and flags in `values`, and convert its whole numbers to int in place."""
    for key, value in values.items():
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if key in _COUNTS:
            is_valid = is_number and _COUNTS[key] <= value < 2**62 and value == int(value)
            _require_value(is_valid, where, key, f"a whole number from {_COUNTS[key]}", value)
            values[key] = int(value)
        elif key in ("dense_ratio", "quantize_change_ratio"):
            _require_value(is_number and 0 <= value <= 1, where, key, "a number from 0 to 1", value)
        elif key in _FLAGS:
            _require_value(value in (True, False), where, key, "true or false", value)


def _check_patterns(where: str, patterns: Any) -> None:
    is_valid = isinstance(patterns, str | list | tuple)
    require(is_valid, f"{where} must list patterns, found {patterns!r}.")
    for pattern in as_patterns(patterns):
        try:
            re.compile(pattern)
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            raise ConfigError(
                f"{where}: {pattern!r} is not a regular expression ({error})."
            ) from None
