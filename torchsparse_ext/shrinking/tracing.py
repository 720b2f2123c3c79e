"""Finds the modules that a layer's outputs reach, by tracing its ancestors with `torch.fx`."""

import heapq
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import fx, nn

from ..model.modules import unwrap
from ..nn.kind import kind_of
from ..nn.kinds.conv import CONV2D, is_depthwise
from ..nn.resizing import PER_FEATURE
from ..pruning import Member
from ..utils.module_attributes import shallow_copy

# Names of modules, functions and methods, as `_operation` gives them.
_ELEMENTWISE = {
    *("celu", "elu", "gelu", "leakyrelu", "mish", "relu", "relu6", "selu", "silu", "softplus"),
    *("hardsigmoid", "hardswish", "hardtanh", "sigmoid", "softsign", "tanh"),
    *("abs", "clamp", "erf", "exp", "neg", "square"),
    *("clone", "contiguous", "float", "half", "identity", "to"),
    *("dropout", "dropout1d", "dropout2d"),
}
_PER_CHANNEL = {
    *("adaptiveavgpool2d", "adaptivemaxpool2d", "avgpool2d", "maxpool2d"),
    *("interpolate", "upsample", "zeropad2d"),
}
_ARITHMETIC = {"add", "div", "iadd", "imul", "mul", "pow", "sub", "truediv"}
_MIXES_FEATURES = {"groupnorm", "layernorm", "logsoftmax", "normalize", "rmsnorm", "softmax"}
_READS_METADATA = {"dim", "getattr", "size"}

# The graph of one `forward`, as the nodes that call each leaf module.
Calls = dict[nn.Module | None, list[fx.Node]]


class TraceError(Exception):
    """Tracing cannot tell where a layer's outputs go. The message gives the reason."""


class _ReachesOutput(Exception):
    """The traced module returns the layer's outputs, so its parent has to be traced."""


def trace_calls(module: nn.Module) -> Calls | None:
    """Trace `module.forward`, or return None if it cannot be traced.

    Each node's `meta` gets its `position` in the graph, and the `module` that it calls or None.
    """
    root = _copy_without_hooks(module)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            graph = _Tracer().trace(root)
    except Exception:  # the user's code can raise anything when it is given proxies for tensors
        return None
    calls: Calls = {}
    for position, node in enumerate(graph.nodes):
        called = root.get_submodule(node.target) if node.op == "call_module" else None
        node.meta.update(position=position, module=called)
        calls.setdefault(called, []).append(node)
    return calls


def trace_dependents(
    layer: nn.Module, ancestors: dict[str, nn.Module], trace: Callable[[nn.Module], Calls | None]
) -> list[Member]:
    """Return the modules that must shrink with the outputs of `layer`.

    `ancestors` go from the layer's parent up to the model, and `trace` is a cached `trace_calls`.
    Raise a ValueError if the outputs cannot be removed, and a TraceError if that is unknown.
    """
    for name, ancestor in ancestors.items():
        if isinstance(ancestor, nn.ModuleList | nn.ModuleDict):
            continue
        if (calls := trace(ancestor)) is None or layer not in calls:
            problem = "cannot be traced" if calls is None else "does not call it"
            raise TraceError(f"{type(ancestor).__name__}.forward {problem}")
        with suppress(_ReachesOutput):
            return _DependentSearch(layer, name).run(calls)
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

    def getattr(self, name: str, value: Any, cache: dict[str, Any]) -> Any:
        """Proxy a parameter under its short name. The default searches the model for its path."""
        is_parameter = isinstance(value, nn.Parameter)
        return self.create_proxy("get_attr", name, (), {}) if is_parameter else value


def _copy_without_hooks(module: nn.Module) -> nn.Module:
    """Return a shallow copy to trace, so that no hook runs and the model's attributes stay."""
    if _is_leaf(module := unwrap(module)):
        return module
    copy = shallow_copy(module)
    copy._forward_hooks.clear()
    copy._forward_pre_hooks.clear()
    copy._modules = {name: m and _copy_without_hooks(m) for name, m in copy._modules.items()}
    return copy


def _operation(node: fx.Node) -> str:
    """Return the name of what a node calls, in lower case and without underscores."""
    if not node.op.startswith("call_"):
        return ""
    target: Any = node.target if (module := node.meta["module"]) is None else type(module)
    return str(getattr(target, "__name__", target)).lower().replace("_", "")


class _DependentSearch:
    """Visits, in graph order, the nodes that use a layer's outputs in the ancestor `prefix`."""

    def __init__(self, layer: nn.Module, prefix: str) -> None:
        self.layer, self.prefix = layer, prefix
        self.shrinking: set[fx.Node] = set()  # the nodes whose values shrink with the layer's
        self.found: dict[fx.Node, Member] = {}
        self.queue: list[tuple[int, fx.Node]] = []
        self.queued: set[fx.Node] = set()

    def run(self, calls: Calls) -> list[Member]:
        for node in calls[self.layer]:
            self._mark_shrinking(node)
        while self.queue:
            self._visit(heapq.heappop(self.queue)[1])
        members = list(dict.fromkeys(self.found.values()))
        for node in (node for member in members for node in calls[member.module]):
            if node not in self.found:
                raise ValueError(f"{self._name(node)} reads it, and other inputs too; exclude it")
        return members

    def _mark_shrinking(self, node: fx.Node) -> None:
        self.shrinking.add(node)
        for user in node.users.keys() - self.queued:
            self.queued.add(user)
            heapq.heappush(self.queue, (user.meta["position"], user))

    def _visit(self, node: fx.Node) -> None:
        module, operation = node.meta["module"], _operation(node)
        if node.op == "output":
            raise _ReachesOutput
        if node in self.shrinking or operation in _READS_METADATA:
            if module is self.layer:
                raise ValueError("it reads its own outputs; exclude it")
            if operation == "getattr" and node.args[1] not in ("shape", "dtype", "device", "ndim"):
                raise TraceError(f"its outputs go through .{node.args[1]!s}")
            return
        if module is not None and kind_of(module) is not None and not is_depthwise(module):
            self.found[node] = Member(module, "inputs")
            return
        if module is not None and (isinstance(module, PER_FEATURE) or is_depthwise(module)):
            if getattr(module, "num_parameters", 0) != 1:  # a PReLU with one slope stays as it is
                self.found[node] = Member(module, "outputs")
        elif operation in _ARITHMETIC:
            for operand in set(node.all_input_nodes) - self.shrinking:
                self._add_other_factor(operand, node)
        elif operation in _MIXES_FEATURES:
            raise ValueError(
                f"{self._name(node)} mixes its outputs, so removing some would change the rest; "
                "exclude it, or pass dependents=[] to mask them only"
            )
        elif operation not in _ELEMENTWISE and not self._keeps_channels(node, operation):
            raise TraceError(f"its outputs go through {self._name(node)}")
        self._mark_shrinking(node)

    def _add_other_factor(self, operand: fx.Node, node: fx.Node) -> None:
        """Add the layer behind the other operand of a product, as in a gated MLP. Refuse a sum."""
        if _operation(node) not in ("mul", "imul"):
            raise ValueError(
                f"its outputs join a residual sum in {self._name(node)}, whose other terms keep "
                "their width; prune a layer inside the block, or pass dependents=[] to mask only"
            )
        while _operation(operand) in _ELEMENTWISE and len(operand.all_input_nodes) == 1:
            self._mark_shrinking(operand)
            operand = operand.all_input_nodes[0]
        if (module := operand.meta["module"]) is None or kind_of(module) is None:
            raise TraceError(f"its outputs are multiplied by {self._name(operand)}")
        self._mark_shrinking(operand)
        self.found[operand] = Member(module, "outputs")

    def _keeps_channels(self, node: fx.Node, operation: str) -> bool:
        """Return whether the node keeps a convolution's channels apart, and in their order."""
        if kind_of(self.layer) != CONV2D:
            return False
        rest, module = [*node.args[1:], *node.kwargs.values()], node.meta["module"]
        if operation == "flatten":
            return bool((rest if module is None else [module.start_dim])[:1] == [1])
        if operation in ("view", "reshape"):
            return bool(rest[1:] == [-1])
        if operation in ("mean", "sum", "amax"):
            dims = rest[0] if rest else None
            return isinstance(dims, tuple | list) and set(dims) <= {2, 3, -1, -2}
        return operation in _PER_CHANNEL

    def _name(self, node: fx.Node) -> str:
        if node.op == "call_module":
            return f"{self.prefix}.{node.target}".lstrip(".")
        if node.op == "get_attr":
            return f"the tensor {node.target}"
        return f"{_operation(node) or node.name}() of {self.prefix or 'the model'}"
