"""Declares ops in the `torchsparse_ext` namespace."""

from collections.abc import Callable
from typing import Any

import torch

# `Library.define` and `impl` cost half as much per call as `torch.library.custom_op`.
_LIBRARY = torch.library.Library("torchsparse_ext", "DEF")


def define(
    schema: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Registers one op for every device and returns it.

    `compute` checks its arguments itself, so that no call can bring a bad pointer to a kernel.
    `fake` gives the output's shape to tracers; outputs are always contiguous and never alias.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    op = getattr(torch.ops.torchsparse_ext, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)
    return op
