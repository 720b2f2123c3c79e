"""Descriptions of decoder blocks. Each is checked against the block's `forward` before it runs."""

from dataclasses import replace
from typing import Any

from .description import (
    Attention,
    Description,
    FeedForward,
    Linear,
    RmsNorm,
    architecture,
    split,
)
from .transformers_library import classes, decoder_signature_of


@architecture(
    *classes(llama="LlamaDecoderLayer", mistral="MistralDecoderLayer"),
    *classes(qwen2="Qwen2DecoderLayer", qwen3="Qwen3DecoderLayer"),
)
def llama(block: Any) -> Description:
    a, f = block.self_attn, block.mlp
    feed_forward = FeedForward(
        _rms(block.post_attention_layernorm), f.gate_proj, f.down_proj, f.act_fn, f.up_proj
    )
    return _decoder(block, (a.q_proj, a.k_proj, a.v_proj), feed_forward)


@architecture(*classes(phi3="Phi3DecoderLayer"))
def phi3(block: Any) -> Description:
    a, f = block.self_attn, block.mlp
    gate, up = split(f.gate_up_proj, 1, 1)
    feed_forward = FeedForward(
        _rms(block.post_attention_layernorm), gate, f.down_proj, f.activation_fn, up
    )
    return _decoder(block, split(a.qkv_proj, a.num_key_value_groups, 1, 1), feed_forward)


@architecture(*classes(gemma3="Gemma3DecoderLayer"))
def gemma3(block: Any) -> Description:
    a, f = block.self_attn, block.mlp
    before, after = _rms(block.pre_feedforward_layernorm), _rms(block.post_feedforward_layernorm)
    feed_forward = FeedForward(before, f.gate_proj, f.down_proj, f.act_fn, f.up_proj, after)
    output_norm = _rms(block.post_attention_layernorm)
    return _decoder(block, (a.q_proj, a.k_proj, a.v_proj), feed_forward, output_norm)


@architecture(*classes(gemma2="Gemma2DecoderLayer"))
def gemma2(block: Any) -> Description:
    uncapped = gemma3(block)
    # Transformers' sdpa leaves the soft cap out.
    cap = 0 if uncapped.signature.uses_sdpa else block.self_attn.attn_logit_softcapping or 0
    return uncapped._replace(attention=uncapped.attention._replace(soft_cap=cap))


@architecture(*classes(gpt2="GPT2Block"))
def gpt2(block: Any) -> Description:
    a, f = block.attn, block.mlp
    query, key, value = split(a.c_attn, 1, 1, 1)
    return Description(
        Attention(block.ln_1, query, key, value, a.c_proj, a.head_dim, a.scaling, a.layer_idx),
        FeedForward(block.ln_2, f.c_fc, f.c_proj, f.act),
        norms_first=True,
        signature=replace(decoder_signature_of(a), rotary=None),
    )


def _decoder(
    block: Any,
    projections: tuple[Linear, ...],
    feed_forward: FeedForward,
    output_norm: RmsNorm | None = None,
) -> Description:
    a, (query, key, value) = block.self_attn, projections
    attention = Attention(
        _rms(block.input_layernorm), query, key, value, a.o_proj, a.head_dim, a.scaling,
        cache_index=a.layer_idx,
        query_norm=_rms(a.q_norm) if hasattr(a, "q_norm") else None,
        key_norm=_rms(a.k_norm) if hasattr(a, "k_norm") else None,
        output_norm=output_norm,
    )  # fmt: skip
    return Description(attention, feed_forward, norms_first=True, signature=decoder_signature_of(a))


def _rms(norm: Any) -> RmsNorm:
    if type(norm).__name__.startswith("Gemma"):
        return RmsNorm(norm, norm.eps, gain_offset=1)
    return RmsNorm(norm, norm.variance_epsilon)
