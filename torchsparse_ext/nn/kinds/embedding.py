"""Embeddings. Each entry is a row, as it is in a tied output head."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...ops._apply_mask import apply_mask
from .. import tensor_parallel
from ..kind import KINDS, Kind
from ..packed import PackedLayer
from ..sparse import SparseLayer, if_enabled


@KINDS.register
class EmbeddingKind(Kind):
    name, module_class, takes_indices = "embedding", nn.Embedding, True

    def training_class(self, layer: nn.Module) -> Any:
        return SparseEmbedding

    def packed_class(self) -> Any:
        return PackedEmbedding


EMBEDDING = EmbeddingKind()


class SparseEmbedding(SparseLayer, nn.Embedding):
    """An `nn.Embedding` with the options of `SparseLinear`. Groups run along each entry."""

    kind, plain_class = EMBEDDING, nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        self._note_call()
        quantizer = if_enabled(self.quantization)
        if self.is_sharded or self.needs_dense_gradient or (quantizer and not quantizer.is_rowwise):
            if self.is_sharded:
                weight = tensor_parallel.effective_weight(self)
            else:
                weight = self._effective_matrix()
            options = (self.padding_idx, None, self.norm_type, self.scale_grad_by_freq)
            return F.embedding(input, weight, *options)
        # No group spans two entries, so only those looked up need masking and quantizing.
        rows, mask = nn.Embedding.forward(self, input), self.combined_mask()
        mask = None if mask is None else F.embedding(input, mask)
        return apply_mask(rows, mask) if quantizer is None else quantizer.quantize(rows, mask)


class PackedEmbedding(PackedLayer, nn.Embedding):  # type: ignore[override]
    """An embedding that decodes only the entries asked for."""

    kinds = (EMBEDDING,)

    def forward(self, input: Tensor) -> Tensor:
        return self.packed_weight.lookup(input)
