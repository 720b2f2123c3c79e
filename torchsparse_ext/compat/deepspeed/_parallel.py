"""Megatron's tensor-parallel linear layers. Each rank compresses its shard on its own."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...distributed.collectives import join, sum_
from ...nn.sparse import TRANSFORMS
from .._checks import require
from ._layers import LinearLayer_Compress

Collective = Callable[[Tensor], Tensor]


class _Exchange(torch.autograd.Function):
    """Applies `forth` to a tensor in the forward pass, and `back` to its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forth: Collective, back: Collective) -> Tensor:
        ctx.back = back
        return forth(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


class _Parallel(LinearLayer_Compress):
    """The base of both layers. `mpu` is Megatron's module of model-parallel utilities."""

    mpu: Any
    skip_bias_add: bool

    def prepare_to_finish_(self, action: str) -> None:
        raise ValueError(
            f"cannot {action}(), as it is one shard of a Megatron layer, and would no longer "
            "communicate with the other ranks; use redundancy_clean()"
        )

    def _shard_size(self, what: str, size: int, mpu: Any) -> int:
        ranks = mpu.get_model_parallel_world_size()
        require(
            size % ranks == 0,
            f"{type(self).__name__}: {what} must be divisible by the {ranks} model-parallel ranks, "
            f"found {size}.",
        )
        return size // ranks

    def _product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(self._effective_input(input), self._effective_matrix(), bias)

    def _exchange(self, x: Tensor, forth: Collective, back: Collective) -> Tensor:
        is_alone = self.mpu.get_model_parallel_world_size() == 1
        return x if is_alone else _Exchange.apply(x, forth, back)

    def _identity(self, x: Tensor) -> Tensor:
        return x.view_as(x)

    def _all_reduce(self, x: Tensor) -> Tensor:
        own = x.clone(memory_format=torch.contiguous_format)
        return sum_(own, [self.mpu.get_model_parallel_group()])

    def _all_gather(self, x: Tensor) -> Tensor:
        group = self.mpu.get_model_parallel_group()
        return join(x, x.dim() - 1, [x.shape[-1]] * group.size(), group)

    def _own_slice(self, x: Tensor) -> Tensor:
        group = self.mpu.get_model_parallel_group()
        return x.chunk(group.size(), -1)[group.rank()].contiguous()


class ColumnParallelLinear_Compress(_Parallel):
    """Holds this rank's outputs. Returns `(output, None)`, or the bias with `skip_bias_add`."""

    def __init__(
        self,
        mpu: Any,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        skip_bias_add: bool = False,
    ) -> None:
        super().__init__(input_size, self._shard_size("output_size", output_size, mpu), bias)
        self.mpu, self.input_size, self.output_size = mpu, input_size, output_size
        self.gather_output, self.skip_bias_add = gather_output, skip_bias_add

    @property
    def output_size_per_partition(self) -> int:
        return self.out_features

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        self.refresh_masks_()
        input_ = self._exchange(input_, self._identity, self._all_reduce)
        bias = self.effective_bias()
        output = self._product(input_, None if self.skip_bias_add else bias)
        if self.gather_output:
            output = self._exchange(output, self._all_gather, self._own_slice)
        return output, bias if self.skip_bias_add else None


class RowParallelLinear_Compress(_Parallel):
    """Holds this rank's inputs. Returns `(output, None)`, or the bias with `skip_bias_add`."""

    def __init__(
        self,
        mpu: Any,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        skip_bias_add: bool = False,
    ) -> None:
        super().__init__(self._shard_size("input_size", input_size, mpu), output_size, bias)
        self.mpu, self.input_size, self.output_size = mpu, input_size, output_size
        self.input_is_parallel, self.skip_bias_add = input_is_parallel, skip_bias_add

    @property
    def input_size_per_partition(self) -> int:
        return self.in_features

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        self.refresh_masks_()
        if not self.input_is_parallel:
            input_ = self._exchange(input_, self._own_slice, self._all_gather)
        output = self._exchange(self._product(input_, None), self._all_reduce, self._identity)
        if (bias := self.effective_bias()) is None or self.skip_bias_add:
            return output, bias
        return output + bias, None


def convert_parallel_layers_(modules: Iterable[Any], mpu: Any) -> None:
    """Convert any of `mpu`'s parallel layers among `modules` in place, keeping the parameters."""
    for module in modules if mpu is not None else ():
        is_column = isinstance(module, mpu.ColumnParallelLinear)
        is_parallel = is_column or isinstance(module, mpu.RowParallelLinear)
        if not is_parallel or isinstance(module, _Parallel):
            continue
        state, (rows, cols) = vars(module), module.weight.shape
        state.update(dict.fromkeys(TRANSFORMS), mpu=mpu, in_features=cols, out_features=rows)
        state.setdefault("skip_bias_add", False)
        if state.pop("bias", None) is None:
            module._parameters.setdefault("bias", None)
        cls = ColumnParallelLinear_Compress if is_column else RowParallelLinear_Compress
        module.__class__ = cls
