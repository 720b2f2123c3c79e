"""Lets a module that computes with a training layer's `weight` see it masked and quantized.

Such a module gets a subclass of its own for as long as the layer is in training. In its `forward`,
each torch function that would read the raw weight is given the effective one. Writes still go to
the raw weight. One that puts back a changed copy, as a clamp does, adds just the change.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..utils.module_attributes import set_class
from .kind import CompressedLayer
from .projection import Lender
from .sparse import SparseLayer
from .weight_readers import ANY_LAYER, weights_read_by

_TRANSPOSES = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH")}
_READS_NO_VALUES = {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "stride"}
_READS_NO_VALUES |= {"data_ptr", "untyped_storage", "register_hook"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}
_ASSIGNMENTS = (Tensor.copy_, Tensor.data.__set__, Tensor.__setitem__)  # type: ignore[attr-defined]


class WeightReader(nn.Module):
    """The base of the class that such a module has, which keeps the name of its own."""

    own_class: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_weight_reader, (self.own_class,), self.__getstate__()


def new_weight_reader(own_class: Any) -> nn.Module:
    """Make the empty module that unpickling fills in."""
    return object.__new__(_reader_class(own_class))


def update_reader_(module: nn.Module) -> None:
    """Give the module its subclass if it reads a training layer's weight, or else its own class."""
    own: Any = module.own_class if WeightReader in type(module).__bases__ else type(module)
    if issubclass(own, WeightReader | CompressedLayer | Lender):  # ours, or FSDP's subclass of it
        return
    names = weights_read_by(own)
    reads = names and any(
        isinstance(layer, SparseLayer) and names & {ANY_LAYER, path.rpartition(".")[2]}
        for path, layer in module.named_modules(remove_duplicate=False)
    )
    if (wanted := _reader_class(own) if reads else own) is not type(module):
        set_class(module, wanted)


@functools.cache
def _reader_class(own: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(own.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(_run) if torch.compiler.is_dynamo_compiling() else _run
        return run(own.forward, self, args, kwargs)

    members = {"__module__": own.__module__, "__qualname__": own.__qualname__, "forward": forward}
    return type(own.__name__, (WeightReader, own), members | {"own_class": own})


def _run(forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    with _CompressedReads(module) as mode:
        output = forward(module, *args, **kwargs)
    if any(tensor._version != version for tensor, version in mode.handed_out):
        raise RuntimeError(
            f"{type(module).__name__} wrote to a view of a compressed layer's weight, and the "
            "write is lost; write to the weight itself, or to its .data."
        )
    return output


class _CompressedReads(TorchFunctionMode):
    def __init__(self, module: nn.Module) -> None:
        self.handed_out: list[tuple[Tensor, int]] = []  # with their versions at the time
        self._effective: dict[int, Callable[[], Any]] = {}  # by the id of the raw tensor
        # For each tensor of a weight's shape that was computed from it: the raw and effective ones.
        self._origins = WeakTensorKeyDictionary()
        for layer in (m for m in module.modules() if isinstance(m, SparseLayer)):
            self._effective.setdefault(id(layer.weight), layer.effective_weight)
            if layer.output_pruning is not None and layer.effective_bias() is not None:
                self._effective[id(layer.bias)] = layer.effective_bias

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        reads = name not in _READS_NO_VALUES or func in _TRANSPOSES
        if reads and self._has_raw((*args, *kwargs.values())) and not _is_called_by_a_layer():
            writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
            args = (*args[:writes], *map(self._replaced, args[writes:]))
            written = ("out", "tensor") if writes else ("out",)  # `nn.init` passes it by name
            kwargs = {k: v if k in written else self._replaced(v) for k, v in kwargs.items()}
        tensors = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor))
        if not (
            self.handed_out
            and (origin := next(filter(None, map(self._origins.get, tensors)), None))
        ):
            return func(*args, **kwargs)
        raw, effective = origin
        is_put_back = func in _ASSIGNMENTS and args[0].data_ptr() == raw.data_ptr()
        if is_put_back and isinstance(args[-1], Tensor) and args[-1] in self._origins:
            args = (*args[:-1], args[-1] + (raw - effective).detach())
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.shape == raw.shape and not is_put_back:
            self._origins[result] = origin
        return result

    def _has_raw(self, value: Any) -> bool:
        is_sequence = type(value) in (list, tuple)
        return any(map(self._has_raw, value)) if is_sequence else id(value) in self._effective

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        if id(value) not in self._effective:
            return value
        effective = self._effective[id(value)]()
        if effective is not value and not effective.is_inference():
            self.handed_out.append((effective, effective._version))
            self._origins[effective] = value, effective
        return effective


def _is_called_by_a_layer() -> bool:
    """Return whether this package's code lies between the present op and the nearest `_run`."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _run.__code__:
        home = frame.f_globals.get("__name__", "")
        if home.startswith("torchsparse_ext.") and home != __name__:
            return True
        frame = frame.f_back
    return False
