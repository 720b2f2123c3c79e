"""Embeddings."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...ops._apply_mask import apply_mask
from ...ops._packed_lookup import packed_lookup
from .. import sharded
from ..kind import EMBEDDING
from ..packed import PackedLayer
from ..sparse import SparseLayer, if_enabled


class SparseEmbedding(SparseLayer, nn.Embedding):
    """An `nn.Embedding` with the options of `SparseLinear`. Groups run along each entry."""

    kind, plain_class = EMBEDDING, nn.Embedding

    def __init__(
        self,
        *args: Any,
        sparsity: float = 0.0,
        pattern: str = "unstructured",
        bits: int | None = None,
        group_size: int | None = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._configure(sparsity=sparsity, pattern=pattern, bits=bits, group_size=group_size)

    def forward(self, input: Tensor) -> Tensor:
        self._note_call()
        quantization = if_enabled(self.quantization)
        if (
            self.is_sharded
            or self.needs_dense_gradient
            or (quantization and not quantization.is_rowwise)
        ):
            weight = sharded.used_weight(self) if self.is_sharded else self._transformed()
            options = (self.padding_idx, None, self.norm_type, self.scale_grad_by_freq)
            return F.embedding(input, weight, *options)
        # No group spans two entries, so only those looked up need transforming.
        rows, mask = super().forward(input), self.combined_mask()
        mask = None if mask is None else F.embedding(input, mask)
        return apply_mask(rows, mask) if quantization is None else quantization.quantize(rows, mask)


class PackedEmbedding(PackedLayer):
    """An embedding that decodes only the entries asked for."""

    kinds, kernel_op = (EMBEDDING,), "lookup"

    def forward(self, input: Tensor) -> Tensor:
        weight = self.packed_weight
        rows = packed_lookup(input, weight.data, weight.layout).to(weight.dtype)
        if (factors := self.row_factors) is None:
            return rows
        return (rows * factors[input].unsqueeze(-1)).to(rows.dtype)
