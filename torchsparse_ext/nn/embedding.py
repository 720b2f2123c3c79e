"""Embeddings."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..ops._packed_lookup import packed_lookup
from .kinds import EMBEDDING
from .packed import PackedLayer
from .sparse import SparseLayer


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
        # No group spans two entries, so only those looked up need transforming.
        mask = None if self._mask is None else F.embedding(input, self._mask)
        return self._transform(super().forward(input), mask)


class PackedEmbedding(PackedLayer):
    """An embedding that decodes only the entries asked for."""

    kinds, kernel_op = (EMBEDDING,), "lookup"

    def forward(self, input: Tensor) -> Tensor:
        return packed_lookup(input, self.packed_weight.data, self.packed_weight.layout)
