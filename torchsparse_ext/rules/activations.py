"""The activation quantization rule."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ..nn import SparseLayer
from ..quantization import ActivationQuantizer
from ..quantization.activations import check_activation_grid
from ..utils.errors import check_flag, located
from ..utils.targets import Targets
from .bits import BitsRule
from .schedule import Schedule, Timeline


@dataclass(frozen=True)
class QuantizeActivations(BitsRule):
    """Rounds the inputs of `targets` to `bits`, each token (or image) over its own range.

    With `static`, a layer has one range instead: a moving average of what training brings it.
    """

    acts_on_inputs = True
    targets: Targets
    bits: int = 8
    _: KW_ONLY
    static: bool = False
    symmetric: bool = True
    schedule: Schedule | None = None
    exclude: Targets = ()

    def __post_init__(self) -> None:
        with located(str(self)):
            self._check_common()
            check_activation_grid(self.bits, self.symmetric)
            check_flag("static", self.static)
        self._check_initial()

    @property
    def slot(self) -> str:
        return "activation_quantizer"

    def new_transform(
        self, matrix: Tensor, previous: ActivationQuantizer | None, index: int
    ) -> ActivationQuantizer:
        quantizer = ActivationQuantizer(matrix.device, self.bits, self.symmetric, self.static)
        if previous is not None and previous.settings() == quantizer.settings():
            quantizer.load_state_dict(previous.state_dict())
        return quantizer

    def value(self, timeline: Timeline, step: int) -> int:
        return self._bits_at(timeline, step)

    def apply(self, layers: Sequence[SparseLayer], value: int) -> None:
        for quantizer in self._transforms_of(layers):
            quantizer.bits.fill_(value)

    def stands_at(self, layers: Sequence[SparseLayer], value: int) -> bool:
        return False  # applying it again changes nothing
