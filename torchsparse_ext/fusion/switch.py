"""Turns fusion off and on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ..backends.native.extension import getenv
from ..utils.errors import check_flag, located

ENVIRONMENT_VARIABLE = "TORCHSPARSE_EXT_FUSION"

# Process-wide, like `use_backend`. The latest `use_fusion` that is still open applies.
_requests: dict[object, bool] = {}


def use_fusion(enabled: bool) -> AbstractContextManager[None]:
    """Within this context, let fused blocks run natively, or make them take their own `forward`."""
    with located("use_fusion"):
        check_flag("enabled", enabled)
    return _requesting(enabled)


@contextmanager
def _requesting(enabled: bool) -> Iterator[None]:
    _requests[entry := object()] = enabled
    try:
        yield
    finally:
        del _requests[entry]


def is_enabled() -> bool:
    if _requests and (requests := list(_requests.values())):
        return requests[-1]
    value = (getenv(ENVIRONMENT_VARIABLE) or "").strip() or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{ENVIRONMENT_VARIABLE}: found {value!r}; set it to 0 (off) or 1 (on).")
    return value == "1"
