"""The checks and warnings that the DeepSpeed, ModelScope and torch.ao APIs share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..distributed import is_sharded
from ..distributed.ddp import watch_for_outer_wrapper
from ..nn.kind import matrix_of
from ..nn.sparse import check_finite
from ..utils.errors import warn


class ConfigError(AssertionError, ValueError):
    """A bad option. The original libraries raise AssertionError, and this one ValueError."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def warn_of_unknown_keys(where: str, given: Iterable[Any], known: Iterable[str]) -> None:
    known = list(known)
    for key in (key for key in given if key not in known):
        close = difflib.get_close_matches(str(key).lower(), known, 1)
        remedy = f"did you mean '{close[0]}'?" if close else f"the keys are {', '.join(known)}."
        warn(f"{where}: the unknown key '{key}' is ignored; {remedy}")


@contextmanager
def warn_if_ddp_misses_parameters(model: nn.Module) -> Iterator[None]:
    """Warn if the body adds parameters to a model that DDP has already wrapped.

    `compress` raises in this case, but the original libraries carry on.
    """
    before = set(model.parameters())
    yield
    if name := next((n for n, p in model.named_parameters() if p not in before), None):
        warning = (
            f"{name} is new, so DistributedDataParallel will not average its gradient, and the "
            "ranks will drift apart; prepare the model before wrapping it, or wrap it anew."
        )
        if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
            warn(warning)
        else:
            watch_for_outer_wrapper(model, warning)


def checked_matrix(layer: nn.Module) -> Tensor:
    """Return the weight as [outputs, inputs], or raise if it is on meta, sharded or not finite."""
    if layer.weight.is_meta:
        raise ValueError("its weight is on the meta device; load the weights first")
    if is_sharded(layer.weight):
        raise ValueError("its weight is sharded; use DDP, or compress() with the same rules")
    check_finite(matrix := matrix_of(layer))
    return matrix
