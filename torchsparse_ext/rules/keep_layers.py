"""The layer reduction rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from ..errors import located
from ..targets import Targets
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
