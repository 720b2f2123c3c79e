"""Multi-head attention that calls its projections as layers; torch's only reads their weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kind import Axis
from ..projection import PROJECTIONS, Lender, Projection
from ..sharded import Shardable

# Cutting heads cuts the outputs of all input projections.
HEADS_AXIS: Axis = (
    ("num_heads",),
    {f"{name}_weight": 0 for name in PROJECTIONS} | {"in_proj_bias": 0, "bias_k": 2, "bias_v": 2},
)


class UnfusedAttention(Lender, nn.MultiheadAttention):
    """The class that an `nn.MultiheadAttention` has while it is compressed, or has lost heads."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask; pass that mask too.")
        if query.is_nested:
            raise RuntimeError(
                "Compressed attention takes no nested tensors; call compress() on the whole "
                "TransformerEncoder, which then stops making them."
            )
        batched = query.dim() == 3
        q, k, v = (self._split_heads(x, batched) for x in self._project(query, key, value))
        mask = self._merge_masks(attn_mask, key_padding_mask, q)
        k, v, mask = self._add_extra_keys(k, v, mask)

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q * self.head_dim**-0.5 @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout)

        output = self.out_proj(heads.transpose(1, 2).flatten(2))
        if not batched:
            return output[0], None if weights is None else weights[0]
        return output if self.batch_first else output.transpose(0, 1), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if not self._qkv_same_embed_dim:
            parts = list(map(self._product, PROJECTIONS[1:], (query, key, value)))
        elif "in_proj" in self._modules:
            # A compressed weight cannot be sliced, so each distinct input gets all three parts.
            of_query = self._product("in_proj", query).chunk(3, -1)
            of_key = of_query if key is query else self._product("in_proj", key).chunk(3, -1)
            of_value = of_key if value is key else self._product("in_proj", value).chunk(3, -1)
            parts = [of_query[0], of_key[1], of_value[2]]
        else:
            parts = list(map(F.linear, (query, key, value), self.in_proj_weight.chunk(3)))
        if self.in_proj_bias is None:
            return parts
        return [x + b.to(x.dtype) for x, b in zip(parts, self.in_proj_bias.chunk(3), strict=True)]

    def _product(self, name: str, x: Tensor) -> Tensor:
        layer = self._modules.get(name)
        return F.linear(x, getattr(self, f"{name}_weight")) if layer is None else layer(x)

    def _split_heads(self, x: Tensor, batched: bool) -> Tensor:
        """Reshape a projection's output to [batch, heads, tokens, head_dim]."""
        x = x[None] if not batched else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _merge_masks(
        self, pairs: Tensor | None, padding: Tensor | None, q: Tensor
    ) -> Tensor | None:
        """Return one additive mask that broadcasts to [batch, heads, queries, keys]."""

        def additive(mask: Tensor) -> Tensor:
            if mask.is_floating_point():
                return mask.to(q.dtype)
            return q.new_zeros(mask.shape).masked_fill_(mask, -torch.inf)

        if pairs is not None:
            pairs = additive(pairs if pairs.dim() == 2 else pairs.unflatten(0, q.shape[:2]))
        if padding is None:
            return pairs
        padding = additive(padding.reshape(q.shape[0], 1, 1, -1))
        return padding if pairs is None else pairs + padding

    def _add_extra_keys(
        self, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        shape, extras = (k.shape[0], self.num_heads, 1, self.head_dim), []
        if self.bias_k is not None and self.bias_v is not None:
            extras.append([x.view(shape[1:]).expand(shape) for x in (self.bias_k, self.bias_v)])
        if self.add_zero_attn:
            extras.append([k.new_zeros(shape)] * 2)
        for extra_k, extra_v in extras:
            k, v = torch.cat([k, extra_k], 2), torch.cat([v, extra_v], 2)
            mask = None if mask is None else F.pad(mask, (0, 1))
        return k, v, mask


def is_attention(module: nn.Module) -> bool:
    """Return whether `module` is torch's own attention. A subclass may compute anything."""
    return type(module) in (nn.MultiheadAttention, UnfusedAttention)


def projection_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return the input projections of torch's attention as layers; none for any other module."""
    return {
        name: module._modules.get(name) or Projection(module, name)
        for name in (PROJECTIONS if is_attention(module) else ())
        if name in module._modules or getattr(module, f"{name}_weight") is not None
    }


def why_out_proj_is_bypassed(module: nn.Module) -> str | None:
    """Return why `module` would ignore the compression of its child `out_proj`, if it would."""
    reason = f"{type(module).__name__} uses its weight without calling it"
    if type(module) is nn.MultiheadAttention and isinstance(module.out_proj, Shardable):
        return f"{reason}; select it with a rule instead of swapping it by hand"
    is_subclass = isinstance(module, nn.MultiheadAttention) and not is_attention(module)
    return reason if is_subclass else None
