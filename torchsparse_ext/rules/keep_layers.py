"""The layer reduction rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from torch import nn

from ..model.modules import first_names
from ..model.save_guard import guard_save_pretrained
from ..shrinking.depth import is_stack, keep_layers_
from ..utils.errors import located
from ..utils.targets import Targets, as_list, describe, matches
from .base import Rule


@dataclass(frozen=True)
class KeepLayers(Rule):
    """Makes the model a shallower student: of each stack in `targets`, only `layers` stay.

    A stack is an `nn.ModuleList` or `nn.Sequential`. This happens at once, and the layers are
    renumbered before any other rule is matched.
    """

    targets: Targets
    layers: Sequence[int]

    def __post_init__(self) -> None:
        with located(str(self)):
            self._check_targets()
            layers = list(self.layers) if isinstance(self.layers, list | tuple | range) else []
            if not layers or any(
                not isinstance(i, Integral) or isinstance(i, bool) for i in layers
            ):
                raise ValueError(
                    f"layers must list the indices to keep, as [1, 3] does, found {self.layers!r}"
                )
            object.__setattr__(self, "layers", tuple(map(int, layers)))

    def apply_(self, model: nn.Module) -> None:
        """Shorten each selected stack of `model`, unless it lies inside another selected one."""
        stacks = {m: name for m, name in first_names(model).items() if is_stack(m)}
        chosen: dict[str, None] = {}
        for target in as_list(self.targets):
            if not (names := [name for m, name in stacks.items() if matches(target, name, m)]):
                examples = ", ".join(map(repr, list(stacks.values())[:3])) or "none at all"
                raise ValueError(
                    f"{self}: {describe(target)} matches no ModuleList or Sequential; "
                    f"this model's include {examples}."
                )
            chosen |= dict.fromkeys(names)
        for name in chosen:
            parts = name.split(".") if name else []
            if not any(".".join(parts[:length]) in chosen for length in range(len(parts))):
                keep_layers_(model, name, self.layers)
        guard_save_pretrained(model)
