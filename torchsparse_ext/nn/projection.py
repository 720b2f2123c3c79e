"""Layers whose weight is a parameter of their parent, so that its state dict key stays."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ..distributed.data_parallel import is_replica, move_shared_modules_

PROJECTIONS = ("in_proj", "q_proj", "k_proj", "v_proj")


class Borrower(nn.Module):
    """Borrows a parameter of `lender`. It is the lender's child `name` only while compressed."""

    owning_class: ClassVar[type[nn.Module]]  # the same layer, with a weight of its own
    lender: nn.Module
    name: str

    def __init__(self, lender: nn.Module, name: str) -> None:
        nn.Module.__init__(self)
        vars(self).update(lender=lender, name=name, training=lender.training)
        self.register_parameter("bias", None)

    @property
    def parameter_name(self) -> str:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        return getattr(self.lender, self.parameter_name)

    def attach_(self) -> None:
        self.lender.add_module(self.name, self)

    def detach_(self) -> None:
        self.lender._modules.pop(self.name, None)

    def take_weight_(self) -> None:
        """Become an ordinary child that owns the weight, so that packing can drop it."""
        self.attach_()
        lender, key = self.lender, self.parameter_name
        del self.lender, self.name
        self.__class__ = self.owning_class  # type: ignore[assignment]
        self._parameters["weight"], lender._parameters[key] = lender._parameters[key], None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "attention" in state:  # pickled by version 0.1.0
            state["lender"] = state.pop("attention")
        super().__setstate__(state)


class Lender(nn.Module):
    """Keeps the children that borrow its parameters informed of changes to them."""

    def _borrowers(self) -> dict[str, Any]:
        children = vars(self).get("_modules", {}).values()
        return {child.parameter_name: child for child in children if isinstance(child, Borrower)}

    def __setattr__(self, name: str, value: Any) -> None:
        """Tell a layer when the weight that it borrows is replaced, as FSDP does."""
        if is_replica(self) and name not in self._buffers:
            return self._fill_replica(name, value)
        before = vars(self).get("_parameters", {}).get(name)
        super().__setattr__(name, value)
        if before is not None and value is not None:
            child = self._borrowers().get(name)
            if hasattr(child, "on_new_weight_"):
                child.on_new_weight_(before)  # type: ignore[union-attr]

    def _fill_replica(self, name: str, value: Any) -> None:
        """Take a child or a parameter from `nn.DataParallel`, which gives the children first."""
        if not isinstance(value, Tensor):
            super().__setattr__(name, value)
            if isinstance(value, Borrower):
                vars(value)["lender"] = self
            return
        self._parameters[name] = value  # type: ignore[assignment]
        if (child := self._borrowers().get(name)) is not None:
            move_shared_modules_(child, value.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        for name, child in self._borrowers().items():
            # A child sees only its own keys, and must know that its weight is a new one.
            if prefix + name in state_dict:
                state_dict[f"{prefix}{child.name}.weight"] = child.weight


class Projection(Borrower, nn.Linear):  # type: ignore[override]
    """An input projection of torch's attention. The bias stays on the attention too."""

    owning_class = nn.Linear

    def __init__(self, attention: nn.Module, name: str) -> None:
        super().__init__(attention, name)
        self.out_features, self.in_features = self.weight.shape

    @property
    def parameter_name(self) -> str:
        return f"{self.name}_weight"
