"""Undoes the rescaling of weights that RWKV does in eval mode, and does not record in its state."""

from typing import Any

from .rollback import restoring


def undo_rescaling_(model: Any) -> None:
    """Give the weights the scale that a new model expects. The next call rescales them again."""
    for module in model.modules():
        if vars(module).get("layers_are_rescaled"):
            with restoring([module], "training"):
                module.training = True
                module._rescale_layers()
