"""The input projections of `nn.MultiheadAttention`, which are bare parameters, seen as layers."""

from torch import Tensor, nn

PROJECTIONS = ("in_proj", "q_proj", "k_proj", "v_proj")


class Projection(nn.Linear):
    """Borrows the attention's `<name>_weight`, which keeps its key. The bias stays there too.

    It is a child of the attention only while it is compressed.
    """

    attention: nn.MultiheadAttention
    name: str

    def __init__(self, attention: nn.MultiheadAttention, name: str) -> None:
        nn.Module.__init__(self)
        vars(self).update(attention=attention, name=name, training=attention.training)
        self.out_features, self.in_features = self.weight.shape
        self.register_parameter("bias", None)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return getattr(self.attention, f"{self.name}_weight")

    def join_(self) -> None:
        self.attention.add_module(self.name, self)

    def leave_(self) -> None:
        self.attention._modules.pop(self.name, None)

    def take_weight_(self) -> None:
        """Becomes an ordinary child that holds the weight, so that packing can drop it."""
        self.join_()
        attention, key = vars(self).pop("attention"), f"{vars(self).pop('name')}_weight"
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self._parameters["weight"], attention._parameters[key] = attention._parameters[key], None


def projections_of(attention: nn.MultiheadAttention) -> dict[str, Projection]:
    """New views of those that are not its children yet."""
    return {
        name: Projection(attention, name)
        for name in PROJECTIONS
        if getattr(attention, f"{name}_weight") is not None and name not in attention._modules
    }
