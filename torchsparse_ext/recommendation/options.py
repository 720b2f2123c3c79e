"""The settings that the search may give a layer."""

from dataclasses import replace
from typing import Literal

from .defaults import BY_ROW, IN_GROUPS, Choices
from .roles import Roles
from .settings import Setting

Goal = Literal["speed", "size"]

_NEARLY_EXACT = [Setting(), Setting(bits=8), BY_ROW]
# The sparse integer kernel is fastest with groups of 256, which also take the fewest bytes.
_SPARSE = [Setting(4, 256, 8, share) for share in (0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.985)]
_GROUP_SIZES = {6: [32, 128], 5: [32, 128], 4: [32, 64, 128], 3: [32, 64, 128], 2: [64]}  # by bits
_DENSE: dict[Goal, list[Setting]] = {
    "speed": [Setting(4, 32, 8), Setting(4, 128, 8)],
    "size": [Setting(bits, size, 8) for bits, sizes in _GROUP_SIZES.items() for size in sizes],
}


def options_by_layer(roles: Roles, choices: Choices, goal: Goal) -> dict[str, list[Setting]]:
    """Return each weight's options, all of which agree with the user's choices."""
    dense = _DENSE[goal]
    body = _distinct([choices.for_body(setting) for setting in (*_NEARLY_EXACT, *dense, *_SPARSE)])
    if goal == "size":  # rounding a head's inputs would save nothing
        dense = [replace(setting, activation_bits=0) for setting in dense]
    ends = _distinct([choices.for_ends(setting) for setting in (*_NEARLY_EXACT, IN_GROUPS, *dense)])
    others = _distinct([choices.for_others(setting) for setting in (Setting(), IN_GROUPS)])
    by_role = ((roles.body, body), (roles.ends, ends), (roles.others, others))
    return {name: options for names, options in by_role for name in names}


def _distinct(settings: list[Setting]) -> list[Setting]:
    return list(dict.fromkeys(replace(s, is_calibrated=gains_by_data(s)) for s in settings))


def gains_by_data(setting: Setting) -> bool:
    """Return whether calibration is worth a search's time. At 8 bits there is little to gain."""
    return bool(setting.sparsity or 0 < setting.bits < 8)
