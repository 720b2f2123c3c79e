"""Finds, in the bytecode of a module's `forward`, where it reads the weight of another module."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

from torch import nn

ANY_LAYER = "*"

_LIBRARIES = ("torch", "torchsparse_ext")  # `update_fused_paths` deals with torch's own readers
_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "is_cuda", "requires_grad"}


@cache
def weights_read_by(cls: type[nn.Module]) -> frozenset[str]:
    """Return each `name` for which `forward`, or code that it calls, has `.name.weight`.

    Where a variable or an expression stands before `.weight`, the name is ANY_LAYER.
    """
    pending, seen, names = _methods(cls, "forward"), set(), set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
            continue
        for steps in _instructions(function.__code__):
            for at, step in enumerate(steps):
                if step.opname == "LOAD_GLOBAL":
                    pending += filter(inspect.isfunction, [function.__globals__.get(step.argval)])
                elif _is_attribute(step) and step.argval == "weight":
                    names.add(_owner(steps, at))
                elif _is_attribute(step) and _is_self(steps[at - 1]):
                    pending += _methods(cls, step.argval)
    return frozenset(filter(None, names))


def _methods(cls: type, name: str) -> list[Any]:
    members = (vars(base).get(name) for base in cls.__mro__)
    functions = (getattr(m, "fget", None) or getattr(m, "__func__", m) for m in members)
    return list(filter(inspect.isfunction, functions))


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Yield those of the code, and then those of each function or comprehension in it."""
    yield [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _is_self(step: dis.Instruction) -> bool:
    loaded = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,)  # maybe two
    return not _is_attribute(step) and loaded == ("self",)


def _owner(steps: list[dis.Instruction], at: int) -> str | None:
    """Name whose weight instruction `at` loads; None for the module's own, or for just a look."""
    start = at
    while _is_attribute(steps[start]):
        start -= 1
    is_a_look = steps[at + 1].argval in _METADATA or steps[start - 1].argval == "isinstance"
    if is_a_look or _is_self(steps[at - 1]):
        return None
    return steps[at - 1].argval if _is_attribute(steps[at - 1]) else ANY_LAYER
