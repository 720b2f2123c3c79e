"""Makes a tiny random model of any architecture in Transformers, and inputs that it runs on."""

import inspect
import itertools
import re
from contextlib import suppress

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCAB, MOST_PARAMETERS = 256, 70e6
SMALLEST_OUTPUT = 1e-30  # near underflow, floats have too few digits to compare

# A model is built with the first of these heads that it has.
HEADS = ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM"]
HEADS += ["IMAGE_CLASSIFICATION", "CTC", "OBJECT_DETECTION", "DEPTH_ESTIMATION"]
CLASSES = dict(modeling_auto.MODEL_MAPPING_NAMES)
for head in [*HEADS[:0:-1], HEADS[0]]:
    names = getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    # An encoder or an encoder-decoder may also serve as a causal model, which is the lesser half.
    is_causal = head == "CAUSAL_LM"
    CLASSES |= {
        kind: name
        for kind, name in names.items()
        if not (is_causal and re.search("Conditional|Masked", str(CLASSES.get(kind))))
    }

# The most that each setting may be, by its name.
DEPTHS = {r"(\w+_)?(num_|n_)?(hidden_|encoder_|decoder_)?layers|n_layer|depth": 2}
WIDTHS = {
    r"\w*vocab_size\w*": VOCAB,
    r"\w*(key_value|kv)_heads|\w*(attention_|num_|n_)heads|n_head": 2,
    r"head_dim|d_kv|d_head|kv_channels|\w*lora_rank": 32,
    r"\w*(hidden_size|hidden_dim|embed_dim|emb_dim|embedding_size)|d_model|n_embd|dim": 64,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|projection_dim)|d_ff|dff|d_inner": 64,
    r"\w*(local|routed|num)_experts": 8,
    r"num_experts_per_tok|moe_topk": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
}

OTHER_SIZES = {"image_size|hidden_sizes": 64, "depths": 1, "chunk_size|state_size": 16}
OTHER_SIZES |= {r"linear_\w+_heads": 2, r"linear_\w+_head_dim": 32}
FOUR_HEADS = {r"\w*(key_value|kv)_heads|\w*(attention_|num_|n_)heads|n_head": 4, "rotary_dim": 16}
FOUR_HEADS |= {"n_groups": 1}
WHOLE_HEADS = {r"head_dim|d_kv|d_head|kv_channels|\w*lora_rank": 128}
WIDE = {"hidden_size": 256}
# Limits are tried in this order. The second item says whether a setting that is None gets one too.
ATTEMPTS = [
    (DEPTHS | WIDTHS | OTHER_SIZES, False),
    (DEPTHS | WIDTHS | OTHER_SIZES | FOUR_HEADS, False),
    (DEPTHS | WIDTHS, False),
    (DEPTHS | WIDTHS | FOUR_HEADS, False),
    (DEPTHS | WIDTHS, True),
    (WIDE | DEPTHS | WIDTHS | WHOLE_HEADS, False),
    (WIDE | DEPTHS | WIDTHS | WHOLE_HEADS, True),
    (WIDTHS, False),
    (DEPTHS | {r"\w*vocab_size": VOCAB}, False),
    ({}, False),
]
# Without these, only a much larger model of that type would run.
EXTRA = {
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "swin": {"window_size": 2},
}


class NotTiny(Exception):
    pass


def small_settings(config, limits, fills):
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = small_settings(value, limits, fills) | {"model_type": value.model_type}
        elif type(value) is int and re.search("token_(id|index)$", name):
            settings[name] = value if value < VOCAB else VOCAB - 1 - len(settings) % 50
        elif isinstance(value, list | tuple) and "depths" in limits:  # one for each stage
            most = [n for pattern, n in limits.items() if re.fullmatch(pattern, name)]
            if most and all(type(entry) is int for entry in value):
                settings[name] = [min(entry, most[0]) for entry in value]
        elif type(value) is int or (value is None and fills):
            most = [n for pattern, n in limits.items() if re.fullmatch(pattern, name)]
            settings |= {name: min(value or most[0], most[0]) if value != 0 else 0} if most else {}
    return settings


def candidate_inputs(model):
    """Yield the inputs that its `forward` names: all of them, and then ever fewer."""
    config = model.config
    vision = getattr(config, "vision_config", None) or config
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", config)
    side = getattr(vision, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else tuple(side)
    channels, frames = getattr(vision, "num_channels", 3), getattr(vision, "num_frames", 2)
    bins = getattr(audio, "num_mel_bins", None) or getattr(audio, "input_feat_per_channel", 80)
    length = 2 * getattr(audio, "max_source_positions", 32)
    shapes = {
        "pixel_values": [(1, channels, *sides), (1, frames, channels, *sides)],
        "input_values": [(1, 2000), (1, 1, 2000), (1, getattr(config, "max_length", 8), bins)],
        "input_features": [(1, 64, bins), (1, bins, length), (1, 64, 160)],
    }
    options = {name: [torch.randn(shape) for shape in own] for name, own in shapes.items()}
    options |= {
        name: [torch.randint(5, 30, (1, 12))] for name in ("input_ids", "decoder_input_ids")
    }
    names = [name for name in options if name in inspect.signature(model.forward).parameters]
    for count in range(len(names), 0, -1):
        for chosen in itertools.combinations(names, count):
            for values in itertools.product(*map(options.get, chosen)):
                yield dict(zip(chosen, values, strict=True))


@torch.no_grad()
def output_of(model, inputs):
    """Return its first tensor of floats. The seed is for models that draw noise in eval mode."""
    torch.manual_seed(0)
    leaves = torch.utils._pytree.tree_leaves(model(**inputs))
    return next(
        t for t in leaves if torch.is_tensor(t) and t.is_floating_point() and t.ndim
    ).clone()


def tiny_model(kind):
    """Return a model that has not been called yet, and its inputs."""
    name = CLASSES[kind]
    for limits, fills in ATTEMPTS:
        with suppress(Exception):  # a config that is cut down by rule may fail in any way
            cls = getattr(transformers, name if isinstance(name, str) else name[0])
            settings = small_settings(cls.config_class(), limits, fills) | EXTRA.get(kind, {})
            config = cls.config_class(**settings)
            with torch.device("meta"):
                if cls(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            trial = cls(config).eval()
            for inputs in candidate_inputs(trial):
                with suppress(Exception):
                    if SMALLEST_OUTPUT < output_of(trial, inputs).abs().max() < torch.inf:
                        torch.manual_seed(0)
                        return cls(config).eval(), inputs
    raise NotTiny
