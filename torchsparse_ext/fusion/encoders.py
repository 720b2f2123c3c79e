"""Descriptions of encoder blocks. Each is checked against the block's `forward` before it runs."""

from typing import Any

import torch
import torch.nn.functional as F

from ..nn.projection import PROJECTIONS
from .description import (
    Attention,
    Description,
    FeedForward,
    NotFusable,
    Part,
    Signature,
    architecture,
    split,
)
from .transformers_library import classes, signature_of


@architecture(
    *classes(bert="BertLayer", electra="ElectraLayer", ernie="ErnieLayer"),
    *classes(roberta="RobertaLayer", xlm_roberta="XLMRobertaLayer", camembert="CamembertLayer"),
)
def bert(block: Any) -> Description:
    a, merge, up, down = (
        block.attention.self,
        block.attention.output,
        block.intermediate,
        block.output,
    )
    layers = a.query, a.key, a.value, merge.dense
    return Description(
        Attention(merge.LayerNorm, *layers, a.attention_head_size, a.scaling),
        FeedForward(down.LayerNorm, up.dense, down.dense, up.intermediate_act_fn),
        norms_first=False,
        signature=signature_of(a),
    )


@architecture(*classes(distilbert="TransformerBlock"))
def distilbert(block: Any) -> Description:
    a, f = block.attention, block.ffn
    layers = a.q_lin, a.k_lin, a.v_lin, a.out_lin
    return Description(
        Attention(block.sa_layer_norm, *layers, a.attention_head_size, a.scaling),
        FeedForward(block.output_layer_norm, f.lin1, f.lin2, f.activation),
        norms_first=False,
        signature=signature_of(a),
    )


@architecture(*classes(mpnet="MPNetLayer"))
def mpnet(block: Any) -> Description:
    a, up, down = block.attention.attn, block.intermediate, block.output
    size = a.attention_head_size
    return Description(
        Attention(block.attention.LayerNorm, a.q, a.k, a.v, a.o, size, size**-0.5),
        FeedForward(down.LayerNorm, up.dense, down.dense, up.intermediate_act_fn),
        norms_first=False,
        signature=Signature("attention_mask", score_bias="position_bias", returns_tuple=True),
    )


@architecture(*classes(vit="ViTLayer", deit="DeiTLayer"))
def vit(block: Any) -> Description:
    a, f = block.attention, block.mlp
    layers = a.q_proj, a.k_proj, a.v_proj, a.o_proj
    return Description(
        Attention(block.layernorm_before, *layers, a.head_dim, a.scaling),
        FeedForward(block.layernorm_after, f.fc1, f.fc2, f.activation_fn),
        norms_first=True,
        signature=signature_of(a),
    )


@architecture(*classes(dinov2="Dinov2Layer", dinov2_with_registers="Dinov2WithRegistersLayer"))
def dinov2(block: Any) -> Description:
    a, f = block.attention.attention, block.mlp
    output = Part(block.attention.output.dense, scaled_by=(block.layer_scale1, "lambda1"))
    is_gated = hasattr(f, "weights_in")
    up, multiplier = split(f.weights_in, 1, 1) if is_gated else (f.fc1, None)
    down = Part(f.weights_out if is_gated else f.fc2, scaled_by=(block.layer_scale2, "lambda1"))
    return Description(
        Attention(block.norm1, a.query, a.key, a.value, output, a.attention_head_size, a.scaling),
        FeedForward(block.norm2, up, down, F.silu if is_gated else f.activation, multiplier),
        norms_first=True,
        signature=signature_of(a, takes_mask=False),
    )


@architecture(*classes(clip="CLIPEncoderLayer"))
def clip(block: Any) -> Description:
    a, f = block.self_attn, block.mlp
    layers = a.q_proj, a.k_proj, a.v_proj, a.out_proj
    return Description(
        Attention(block.layer_norm1, *layers, a.head_dim, a.scale),
        FeedForward(block.layer_norm2, f.fc1, f.fc2, f.activation_fn),
        norms_first=True,
        signature=signature_of(a),
    )


@architecture(*classes(whisper="WhisperEncoderLayer"))
def whisper(block: Any) -> Description:
    if block.final_layer_norm.weight.dtype is torch.float16:
        raise NotFusable("in float16 it clamps its output; use float32 or bfloat16")
    a = block.self_attn
    layers = a.q_proj, a.k_proj, a.v_proj, a.out_proj
    return Description(
        Attention(block.self_attn_layer_norm, *layers, a.head_dim, a.scaling),
        FeedForward(block.final_layer_norm, block.fc1, block.fc2, block.activation_fn),
        norms_first=True,
        signature=signature_of(a),
    )


@architecture("torch.nn.modules.transformer.TransformerEncoderLayer")
def torch_encoder(block: Any) -> Description:
    a = block.self_attn
    if a.bias_k is not None or a.add_zero_attn:
        raise NotFusable("its attention adds keys of its own")
    joint = a._modules.get(PROJECTIONS[0], a.in_proj_weight)
    query, key, value = split(joint, 1, 1, 1, bias=a.in_proj_bias)
    return Description(
        Attention(block.norm1, query, key, value, a.out_proj, a.head_dim, a.head_dim**-0.5),
        FeedForward(block.norm2, block.linear1, block.linear2, block.activation),
        norms_first=block.norm_first,
        signature=Signature("src_mask", "src_key_padding_mask", is_batch_first=a.batch_first),
    )
