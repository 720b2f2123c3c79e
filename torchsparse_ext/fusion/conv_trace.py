"""Finds what a block of convolutions computes, by running its own `forward` on a stand-in.

The stand-in can pass through layers, norms, activations and sums, and any other use of it ends the
trace. So there is no list of architectures, and nothing in `forward` goes unseen. Unlike torch.fx,
this patches nothing, so other threads may run models meanwhile.
"""

import weakref
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..nn.kinds.conv import PackedConvLayer
from ..utils.module_attributes import has_own_forward, shallow_copy
from .description import NotFusable

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ACTIVATIONS = {nn.ReLU: "relu", nn.SiLU: "silu"}
_FUNCTIONS = {F.relu: "relu", torch.relu: "relu", F.silu: "silu"}
_NO_EFFECT = (nn.Identity, nn.Dropout, nn.Dropout2d)  # in eval mode
# torch's modules that give a new tensor, or with `inplace` change their input.
_HOMES = {f"torch.nn.modules.{name}" for name in ("activation", "batchnorm", "conv", "pooling")}


@dataclass(eq=False)
class Step:
    """A module's call, a sum, or an activation. With no `inputs`, it is the block's input."""

    inputs: list["Step"] = field(default_factory=list)
    module: Any = None
    activation: str | None = None


class _Hidden:
    """Replaces a module's own tensors, which a trace must neither change nor depend on."""

    def __bool__(self) -> bool:
        raise NotFusable("it branches on a tensor")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    __hash__ = object.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` asks for it, and would take the wrong branch
        raise NotFusable("it branches on a tensor's type")


class _StandIn(_Hidden):
    """A tensor's place in the trace. An operation in place gives it a new step."""

    def __init__(self, trace: "_Trace", step: Step) -> None:
        self.trace, self.step = trace, step
        trace.stand_ins.append(weakref.ref(self))

    def __add__(self, other: Any) -> "_StandIn":
        return self.trace.record([self, other])

    def __iadd__(self, other: Any) -> "_StandIn":
        return self.trace.record([self, other], in_place=True)

    def relu(self) -> "_StandIn":
        return self.trace.record([self], activation="relu")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        in_place = bool((kwargs or {}).get("inplace"))
        return args[0].trace.record(args, in_place, activation=_FUNCTIONS[func])


class _Trace:
    def __init__(self) -> None:
        self.steps = [Step()]
        self.stand_ins: list[weakref.ref[_StandIn]] = []
        self.twins: list[tuple[nn.Module, list[Any]]] = []  # each with its attributes

    def record(self, inputs: Any, in_place: bool = False, **fields: Any) -> _StandIn:
        self.steps.append(step := Step([each.step for each in inputs], **fields))
        if not in_place:
            return _StandIn(self, step)
        if inputs[0].step is self.steps[0]:
            raise NotFusable("it changes its input in place")
        inputs[0].step = step
        return inputs[0]

    def twin_of(self, module: Any) -> nn.Module:
        """Return a copy in eval mode, with no hooks, in which torch's layers only record calls."""
        if has_own_forward(module):
            raise NotFusable("a module in it has had its forward replaced")
        twin: Any = shallow_copy(module)
        twin.training = False
        twin._forward_hooks.clear()
        twin._forward_pre_hooks.clear()
        for table in (twin._parameters, twin._buffers):
            table.update({key: _Hidden() for key, tensor in table.items() if tensor is not None})
        lists = {key: own.copy() for key, own in vars(twin).items() if type(own) in (list, deque)}
        vars(twin).update(lists)
        if type(module) in _NO_EFFECT:
            twin.forward = lambda x: x
        elif isinstance(module, PackedConvLayer) or type(module).__module__ in _HOMES:
            twin.forward = partial(self._call, module)
        else:
            twin.__class__ = vars(type(module)).get("plain_class", type(module))
            twin._modules = {
                k: None if m is None else self.twin_of(m) for k, m in module._modules.items()
            }
        self.twins.append((twin, list(vars(twin).values())))
        return twin

    def _call(self, module: nn.Module, x: _StandIn) -> _StandIn:
        name = _ACTIVATIONS.get(type(module))
        fields = {"activation": name} if name else {"module": module}
        return self.record([x], getattr(module, "inplace", False), **fields)


def trace(block: nn.Module) -> tuple[list[Step], Step]:
    """Return the steps of a block in order, from its input on, and the step that it returns."""
    recording = _Trace()
    try:
        output = recording.twin_of(block).forward(_StandIn(recording, recording.steps[0]))
    except NotFusable:
        raise
    except Exception as error:  # the stand-in refuses all that it does not know
        raise NotFusable(
            f"its forward does more than convolve, normalize and add ({error})"
        ) from None
    has_changed = any(
        len(before) != len(vars(twin)) or not all(map(is_, before, vars(twin).values()))
        for twin, before in recording.twins
    )
    output = output.step if type(output) is _StandIn else None
    is_kept = any(stand_in() is not None for stand_in in recording.stand_ins)
    if output is None or has_changed or is_kept:
        raise NotFusable("its forward keeps state, or returns no single tensor")
    return recording.steps, output
