"""A Transformers config as llama.cpp's hyperparameters.

llama.cpp builds each architecture into its code. A setting that it would ignore is refused here.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

Metadata = dict[str, Any]  # by GGUF key; `{arch}` in one stands for the architecture


class Architecture(NamedTuple):
    name: str  # llama.cpp's
    biases: tuple[str, ...] = ("attn_q", "attn_k", "attn_v")  # the layers that may have one
    fixed: dict[str, Any] = {}  # noqa: RUF012 - config values that llama.cpp takes for granted
    window_period: int = 0  # by default, all layers slide but the last of each so many


_LLAMA = Architecture(
    "llama", ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "qwen2": Architecture("qwen2"),
    "qwen2_moe": Architecture("qwen2moe", fixed={"norm_topk_prob": False}),
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe", fixed={"norm_topk_prob": True}),
    "gemma": Architecture("gemma", ()),
    "gemma2": Architecture("gemma2", (), window_period=2),
    "gemma3_text": Architecture("gemma3", (), {"attn_logit_softcapping": None}, window_period=6),
}
# Gemma 2 and 3 are recognized as the 27B models by their depth, and then scale attention otherwise.
_DEPTHS_OF_27B = {"gemma2": 46, "gemma3": 62}
_ROPE_OPTIONS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def hyperparameters(config: Any, architecture: Architecture) -> Metadata:
    """Return what llama.cpp needs to build the model, or raise if it would build another."""
    _check_fixed(config, architecture)
    return {
        "{arch}.vocab_size": config.vocab_size,
        "{arch}.context_length": context_length(config, architecture),
        "{arch}.block_count": config.num_hidden_layers,
        "{arch}.embedding_length": config.hidden_size,
        "{arch}.feed_forward_length": config.intermediate_size,
        "{arch}.attention.head_count": config.num_attention_heads,
        "{arch}.attention.head_count_kv": config.num_key_value_heads,
        "{arch}.attention.key_length": head_size(config),
        "{arch}.attention.value_length": head_size(config),
        "{arch}.attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "{arch}.rope.dimension_count": head_size(config),
        **_rope(config, architecture),
        **_experts(config),
        **(_gemma_attention(config, architecture) if architecture.window_period else {}),
    }


def _refusal(setting: str, found: Any, needed: Any) -> ValueError:
    return ValueError(
        f"config.{setting} is {found!r}, and llama.cpp would compute as if it were {needed}; "
        "export this model to 'onnx' or 'compressed-tensors'."
    )


def _check_fixed(config: Any, architecture: Architecture) -> None:
    fixed = {"is_causal": True, **architecture.fixed}
    for setting, needed in fixed.items():
        if (found := getattr(config, setting, needed)) != needed:
            raise _refusal(setting, found, needed)
    if getattr(config, "use_bidirectional_attention", None):
        raise _refusal("use_bidirectional_attention", True, False)
    setting = "hidden_activation" if architecture.window_period else "hidden_act"
    # The first Gemma's config says "gelu", although it was trained with the approximation.
    known = ("gelu_pytorch_tanh", "gelu") if "gemma" in architecture.name else ("silu", "swish")
    if (activation := getattr(config, setting)) not in known:
        raise _refusal(setting, activation, known[0])
    share = config.hidden_size // config.num_attention_heads
    if architecture.name.startswith("qwen2") and head_size(config) != share:
        raise _refusal("head_dim", head_size(config), share)


def context_length(config: Any, architecture: Architecture) -> int:
    """Return the longest text. Without llama.cpp's sliding window, it must fit in one window."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    slides = window and (kinds is None or "sliding_attention" in kinds)
    if slides and not architecture.window_period:
        return min(config.sliding_window, config.max_position_embeddings)
    return config.max_position_embeddings


def _rope(config: Any, architecture: Architecture) -> Metadata:
    by_kind = config.rope_parameters
    rope, found = by_kind.get("full_attention", by_kind), {}
    if sliding := by_kind.get("sliding_attention"):
        if sliding["rope_type"] != "default":
            raise _refusal("rope_parameters", sliding, "unscaled in sliding layers")
        found["{arch}.rope.freq_base_swa"] = float(sliding["rope_theta"])
    kind = rope["rope_type"]
    given = {key for key, value in rope.items() if value is not None}
    options = given - {"rope_type", "type", "rope_theta"}
    is_unknown = kind not in _ROPE_OPTIONS or (kind == "llama3" and architecture.name != "llama")
    if is_unknown or options != set(_ROPE_OPTIONS[kind]):
        raise _refusal("rope_parameters", rope, "plain, or linear, YaRN or Llama 3's by default")
    if kind in ("linear", "yarn"):
        found["{arch}.rope.scaling.type"] = kind
        found["{arch}.rope.scaling.factor"] = float(rope["factor"])
    if kind == "yarn":
        length = rope["original_max_position_embeddings"]
        found["{arch}.rope.scaling.original_context_length"] = length
    return found | {"{arch}.rope.freq_base": float(rope["rope_theta"])}


def rope_factors(config: Any) -> Tensor | None:
    """Return what Llama 3 divides each rotary frequency by, which GGUF holds as a tensor."""
    rope, size = config.rope_parameters, head_size(config)
    if rope.get("rope_type") != "llama3":
        return None
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (torch.arange(0, size, 2).double() / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled = ((turns - low) / (high - low)).nan_to_num().clamp(0, 1)
    return (1 / (unscaled + (1 - unscaled) / rope["factor"])).float()


def _experts(config: Any) -> Metadata:
    settings = {
        "{arch}.expert_count": "num_experts",
        "{arch}.expert_used_count": "num_experts_per_tok",
        "{arch}.expert_feed_forward_length": "moe_intermediate_size",
        "{arch}.expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    }
    if config.model_type not in ("mixtral", "qwen2_moe", "qwen3_moe"):
        return {}
    if getattr(config, "mlp_only_layers", None):
        raise _refusal("mlp_only_layers", config.mlp_only_layers, "empty")
    if getattr(config, "decoder_sparse_step", 1) != 1:
        raise _refusal("decoder_sparse_step", config.decoder_sparse_step, 1)
    return {key: getattr(config, name) for key, name in settings.items() if hasattr(config, name)}


def _gemma_attention(config: Any, architecture: Architecture) -> Metadata:
    depth, period = config.num_hidden_layers, architecture.window_period
    is_27b = depth == _DEPTHS_OF_27B[architecture.name]
    scalar = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
    if config.query_pre_attn_scalar != scalar:
        raise _refusal("query_pre_attn_scalar", config.query_pre_attn_scalar, scalar)
    # A period, since all but the latest releases of llama.cpp would ignore a list.
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    period = slides.index(False) + 1 if False in slides else max(period, depth + 1)
    if slides != [(index + 1) % period > 0 for index in range(depth)]:
        raise _refusal("layer_types", config.layer_types, "periodic")
    found: Metadata = {}
    if any(slides):  # llama.cpp aborts on a window that no layer has
        found["{arch}.attention.sliding_window"] = config.sliding_window
        found["{arch}.attention.sliding_window_pattern"] = period
    elif architecture.name == "gemma2":
        raise _refusal("layer_types", config.layer_types, "sliding in some layer")
    for setting, default in (("attn_logit_softcapping", 50), ("final_logit_softcapping", 30)):
        if cap := getattr(config, setting):
            found[f"{{arch}}.{setting}"] = float(cap)
        elif architecture.name == "gemma2":
            raise _refusal(setting, cap, default)
    return found
