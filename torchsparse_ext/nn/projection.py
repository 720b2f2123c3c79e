"""A layer whose weight is a parameter of its parent: an input projection of torch's attention."""

from torch import Tensor, nn

PROJECTIONS = ("in_proj", "q_proj", "k_proj", "v_proj")


class Projection(nn.Linear):
    """Borrows the parameter `<name>_weight` of `attention`, so that its state dict key stays.

    The bias stays on the attention too. This is a child of the attention only while compressed.
    """

    attention: nn.Module
    name: str

    def __init__(self, attention: nn.Module, name: str) -> None:
        nn.Module.__init__(self)
        vars(self).update(attention=attention, name=name, training=attention.training)
        self.out_features, self.in_features = self.weight.shape
        self.register_parameter("bias", None)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return getattr(self.attention, f"{self.name}_weight")

    def attach_(self) -> None:
        self.attention.add_module(self.name, self)

    def detach_(self) -> None:
        self.attention._modules.pop(self.name, None)

    def take_weight_(self) -> None:
        """Become an ordinary child that owns the weight, so that packing can drop it."""
        self.attach_()
        attention, key = vars(self).pop("attention"), f"{vars(self).pop('name')}_weight"
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self._parameters["weight"], attention._parameters[key] = attention._parameters[key], None
