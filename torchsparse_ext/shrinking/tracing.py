"""Follows a layer's outputs through the code of its parents, with `torch.fx`."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from ..model.modules import unwrap
from ..nn.kind import kind_of
from ..nn.kinds.conv import CONV2D, is_depthwise
from ..nn.resizing import PER_FEATURE
from ..pruning import Member
from ..utils.module_attributes import shallow_copy

# Operations by name, in lower case and without underscores, be they modules, functions or methods.
_ELEMENTWISE = frozenset(
    [
        "abs",
        "celu",
        "clamp",
        "clone",
        "contiguous",
        "dropout",
        "dropout1d",
        "dropout2d",
        "elu",
        "erf",
        "exp",
        "float",
        "gelu",
        "half",
        "hardsigmoid",
        "hardswish",
        "hardtanh",
        "identity",
        "leakyrelu",
        "mish",
        "neg",
        "relu",
        "relu6",
        "selu",
        "sigmoid",
        "silu",
        "softplus",
        "softsign",
        "square",
        "tanh",
        "to",
    ]
)
_PER_CHANNEL = frozenset(
    [
        "adaptiveavgpool2d",
        "adaptivemaxpool2d",
        "avgpool2d",
        "interpolate",
        "maxpool2d",
        "upsample",
        "zeropad2d",
    ]
)
_ARITHMETIC = frozenset(["add", "div", "iadd", "imul", "mul", "pow", "sub", "truediv"])
_MIXING = frozenset(["groupnorm", "layernorm", "logsoftmax", "normalize", "rmsnorm", "softmax"])
_QUERIES = frozenset(("dim", "getattr", "size"))


class Lost(Exception):
    """The units went where they cannot be followed."""


class _Escaped(Exception):
    """The units leave the module that was traced."""


def trace_dependents(ancestors: list[tuple[str, nn.Module]], layer: nn.Module) -> list[Member]:
    """The modules that must lose what the outputs of `layer` lose; a ValueError if nothing can.

    `ancestors` run from the layer's parent to the model.
    """
    for name, ancestor in ancestors:
        if isinstance(ancestor, nn.ModuleList | nn.ModuleDict):
            continue
        try:
            return _Flow(ancestor, name, layer).members()
        except _Escaped:
            continue
    raise ValueError(
        "its outputs are the model's, so they cannot be removed; exclude it, or pass "
        "dependents=[] to mask them only"
    )


def _is_leaf(module: nn.Module) -> bool:
    own = type(module).__module__.startswith("torch.nn") and not isinstance(module, nn.Sequential)
    return own or kind_of(module) is not None or isinstance(module, PER_FEATURE)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return _is_leaf(module)


def _without_hooks(module: nn.Module) -> nn.Module:
    """A twin to trace, so that nothing that `forward` sets or calls touches the real one."""
    if _is_leaf(module := unwrap(module)):
        return module
    twin = shallow_copy(module)
    twin._forward_hooks.clear()
    twin._forward_pre_hooks.clear()
    twin._modules = {name: m and _without_hooks(m) for name, m in twin._modules.items()}
    return twin


@dataclass
class _Flow:
    ancestor: nn.Module
    prefix: str
    layer: nn.Module
    carriers: set[fx.Node] = field(default_factory=set)  # the nodes whose values have the units
    found: dict[fx.Node, Member] = field(default_factory=dict)

    def members(self) -> list[Member]:
        self.root = _without_hooks(self.ancestor)
        try:
            with warnings.catch_warnings(), torch.random.fork_rng([]):
                warnings.simplefilter("ignore")
                nodes = list(_Tracer().trace(self.root).nodes)
        except Exception:  # whatever the user's code makes of being given no real tensors
            raise Lost(f"{type(self.ancestor).__name__}.forward cannot be traced") from None
        self.carriers = {node for node in nodes if self._module(node) is self.layer}
        if not self.carriers:
            raise Lost(f"{type(self.ancestor).__name__}.forward does not call it")
        seen: set[fx.Node] = set()
        while waiting := [n for n in nodes if n not in seen and self._inputs(n)]:
            seen.add(waiting[0])
            self._visit(waiting[0])
        modules = {member.module for member in self.found.values()}
        for node in nodes:
            if self._module(node) in modules and node not in self.found:
                raise ValueError(f"{self._name(node)} reads it, and other inputs too; exclude it")
        return list(dict.fromkeys(self.found.values()))

    def _visit(self, node: fx.Node) -> None:
        module, operation = self._module(node), self._operation(node)
        if node.op == "output":
            raise _Escaped
        if node in self.carriers or operation in _QUERIES:
            if module is self.layer:
                raise ValueError("it reads its own outputs; exclude it")
            if operation == "getattr" and node.args[1] not in ("shape", "dtype", "device", "ndim"):
                raise Lost(f"its outputs go through .{node.args[1]!s}")
            return
        if module is not None and kind_of(module) is not None and not is_depthwise(module):
            self.found[node] = Member(module, "inputs")
            return
        if module is not None and (isinstance(module, PER_FEATURE) or is_depthwise(module)):
            if getattr(module, "num_parameters", 0) != 1:
                self.found[node] = Member(module, "outputs")
        elif operation in _ARITHMETIC:
            for other in set(node.all_input_nodes) - self.carriers:
                self._join(other, node)
        elif operation in _MIXING:
            raise ValueError(
                f"{self._name(node)} mixes its outputs, so removing some would change the rest; "
                "exclude it, or pass dependents=[] to mask them only"
            )
        elif operation not in _ELEMENTWISE and not self._keeps_channels(node, operation):
            raise Lost(f"its outputs go through {self._name(node)}")
        self.carriers.add(node)

    def _join(self, other: fx.Node, meeting: fx.Node) -> None:
        """The other factor of a product, as in a gated MLP, must lose the same units."""
        if self._operation(meeting) not in ("mul", "imul"):
            raise ValueError(
                f"its outputs join a residual sum in {self._name(meeting)}, whose other terms keep "
                "their width; prune a layer inside the block, or pass dependents=[] to mask only"
            )
        while self._operation(other) in _ELEMENTWISE and len(other.all_input_nodes) == 1:
            self.carriers.add(other)
            other = other.all_input_nodes[0]
        module = self._module(other)
        if module is None or kind_of(module) is None:
            raise Lost(f"its outputs are multiplied by {self._name(other)}")
        self.carriers.add(other)
        self.found[other] = Member(module, "outputs")

    def _keeps_channels(self, node: fx.Node, operation: str) -> bool:
        if kind_of(self.layer) != CONV2D:
            return False
        rest, module = [*node.args[1:], *node.kwargs.values()], self._module(node)
        if operation == "flatten":
            return bool((rest if module is None else [module.start_dim])[:1] == [1])
        if operation in ("view", "reshape"):
            return bool(rest[1:] == [-1])
        if operation in ("mean", "sum", "amax"):
            dims = rest[0] if rest else None
            return isinstance(dims, tuple | list) and set(dims) <= {2, 3, -1, -2}
        return operation in _PER_CHANNEL

    def _inputs(self, node: fx.Node) -> set[fx.Node]:
        return self.carriers.intersection(node.all_input_nodes)

    def _module(self, node: fx.Node) -> nn.Module | None:
        return self.root.get_submodule(str(node.target)) if node.op == "call_module" else None

    def _operation(self, node: fx.Node) -> str:
        if node.op not in ("call_module", "call_function", "call_method"):
            return ""
        target: Any = node.target if (module := self._module(node)) is None else type(module)
        return str(getattr(target, "__name__", target)).lower().replace("_", "")

    def _name(self, node: fx.Node) -> str:
        if node.op == "call_module":
            return f"{self.prefix}.{node.target}".lstrip(".")
        return f"{self._operation(node) or node.name}() of {self.prefix or 'the model'}"
