"""Chooses the backend for each call."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import torch

from .errors import Unsupported
from .native.extension import getenv

NAMES = ("reference", "native", "triton")
ENVIRONMENT_VARIABLE = "TORCHSPARSE_EXT_BACKEND"

# Process-wide, like torch's own backend flags: autograd may run backward on another thread. The
# latest `use_backend` that is still open applies, in whatever order threads close theirs.
_requests: dict[object, str] = {}


@cache
def _backend(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _checked(name: str, source: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{source}: unknown backend {name!r}; choose from {', '.join(NAMES)}.")
    return name


def requested() -> str | None:
    """Return the backend that `use_backend` or the environment asks for, if either does."""
    if _requests and (names := list(_requests.values())):
        return names[-1]
    name = getenv(ENVIRONMENT_VARIABLE)
    return _checked(name.strip().lower(), ENVIRONMENT_VARIABLE) if name else None


def allows_tf32() -> bool:
    """Return whether torch may multiply float32 in TF32, which also changes the choice."""
    flags = torch.backends.cuda.matmul
    # Where torch has the newer flag, reading the older one raises once the newer has been set.
    return flags.fp32_precision == "tf32" if hasattr(flags, "fp32_precision") else flags.allow_tf32


def use_backend(name: str) -> AbstractContextManager[None]:
    """Run each op that backend `name` implements on it, or raise. Other ops choose as usual."""
    state = _backend(_checked(name, "use_backend")).describe()
    if not state["available"]:
        raise RuntimeError(f"The {name} backend is not available: {state['reason']}")
    return _requesting(name)


@contextmanager
def _requesting(name: str) -> Iterator[None]:
    _requests[entry := object()] = name
    try:
        yield
    finally:
        del _requests[entry]


def _first(op: str, device: torch.device, attempt: Callable[[str, Callable[..., Any]], Any]) -> Any:
    """Return `attempt` on the first backend that has `op` and does not raise Unsupported."""
    by_name = requested()
    automatic = (
        ("native", "triton", "reference") if device.type == "cuda" else ("native", "reference")
    )
    for name in automatic if by_name is None else (by_name, *automatic):
        try:
            if function := _backend(name).find(op, device):
                return attempt(name, function)
        except Unsupported as reason:
            if name == by_name:
                raise RuntimeError(f"The {name} backend cannot run {op}: {reason}") from None
    raise AssertionError(f"the reference lacks {op}")


def run(op: str, device: torch.device, *args: Any) -> Any:
    return _first(op, device, lambda _, function: function(*args))


class Planned:
    """Decorates a backend's op that is chosen in two steps, so that a caller can keep the first.

    `choose` takes the op's arguments, and returns the function to run on them. That function serves
    any arguments with the same shapes, strides, dtypes and devices.
    """

    def __init__(self, choose: Callable[..., Callable[..., Any]]) -> None:
        self.choose = choose

    def __call__(self, *args: Any) -> Any:
        return self.choose(*args)(*args)


def plan(op: str, device: torch.device, *args: Any) -> Callable[..., Any]:
    """Return the function that `run` would try first for arguments like these."""
    return _first(op, device, lambda _, f: f.choose(*args) if isinstance(f, Planned) else f)


def backend_for(op: str, device: torch.device) -> str:
    """Return the name of the backend that `run` would try first."""
    return str(_first(op, device, lambda name, _: name))


def backend_info() -> dict[str, Any]:
    """Return the requested backend, the one that CPU tensors get, and the state of each."""
    states = {name: _backend(name).describe() for name in NAMES}
    by_name = requested()
    automatic = "native" if states["native"]["available"] else "reference"
    return {"requested": by_name, "cpu": by_name or automatic, "backends": states}
