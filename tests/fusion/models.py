"""Tiny models of every architecture that has a description, and ways to watch them run."""

from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from torch import nn

import torchsparse_ext as tsx
from torchsparse_ext.fusion import plan, runs

BLOCKS = r"(^|\.)(layers?|h)\.\d+\."
DEPTH = 3
SIZES = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": DEPTH}
TEXT = SIZES | {"intermediate_size": 100, "vocab_size": 50, "max_position_embeddings": 700}
IMAGE = SIZES | {"intermediate_size": 100, "image_size": 20, "patch_size": 4}
WHISPER = {
    "d_model": 48,
    "encoder_layers": DEPTH,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 100,
}
WHISPER |= {"decoder_layers": 1, "decoder_attention_heads": 4, "max_source_positions": 30}
CONFIGS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "electra", "ernie"], TEXT),
    **dict.fromkeys(["mpnet", "clip_text_model"], TEXT),
    "distilbert": {"dim": 48, "n_heads": 4, "n_layers": DEPTH, "hidden_dim": 100, "vocab_size": 50},
    **dict.fromkeys(["vit", "deit", "dinov2", "dinov2_with_registers"], IMAGE),
    "clip_vision_model": IMAGE,
    "whisper": WHISPER,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
SLIDING = DECODER | {"sliding_window": 5}
GEMMA = SLIDING | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
DECODERS = {
    **dict.fromkeys(["llama", "qwen2", "qwen3"], DECODER),
    "mistral": SLIDING,
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 10},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 10},
    "phi3": TEXT | {"num_key_value_heads": 2, "pad_token_id": 0, "partial_rotary_factor": 0.5},
    "gpt2": {"n_embd": 48, "n_head": 4, "n_layer": DEPTH, "vocab_size": 50, "pad_token_id": 0},
}
TEXT_MODELS = [name for name, config in CONFIGS.items() if "vocab_size" in config]

SPARSE = [tsx.Prune(BLOCKS, 0.8), tsx.Quantize(BLOCKS, 4)]


def randomized(model):
    """Give a model weights with which attention is sharp, and every bias and gain matters."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.normal_(float(not name.endswith("bias")), 0.3)
            elif parameter.dim() == 2:
                parameter.normal_(0, 2 * parameter.shape[1] ** -0.5)
    return model.eval()


def plain(name="bert", auto=transformers.AutoModel, **options):
    model = auto.from_config(
        transformers.AutoConfig.for_model(name, **(CONFIGS | DECODERS)[name] | options)
    )
    return randomized(model.encoder if name == "whisper" else model)


def packed(name="bert", rules=SPARSE, **options):
    return tsx.compress(plain(name, **options), rules).pack()


def torch_encoder(features=48, heads=4, inner=100, depth=DEPTH, rules=SPARSE, **options):
    layer = nn.TransformerEncoderLayer(features, heads, inner, **{"batch_first": True} | options)
    model = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    return tsx.compress(randomized(model), rules).pack()


def inputs_for(name="bert", lengths=(9, 9), pad_left=False):
    if name == "whisper":
        return {"input_features": torch.randn(len(lengths), 80, 60)}
    if name not in (*TEXT_MODELS, *DECODERS):
        return {"pixel_values": torch.randn(len(lengths), 3, 20, 20)}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 50, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.flip(1) if pad_left else mask}


@contextmanager
def native_calls():
    """Yield a list that gains the number of blocks in each native call, other than a probe's."""
    calls, run, probe = [], runs.run_natively, plan.check_on_probe

    def counting(chain, *args):
        calls.append(len(chain))
        return run(chain, *args)

    def uncounted(*args):
        with mock.patch.object(runs, "run_natively", run):
            probe(*args)

    with (
        mock.patch.object(runs, "run_natively", counting),
        mock.patch.object(plan, "check_on_probe", uncounted),
    ):
        yield calls


@torch.no_grad()
def check(model, *args, calls=(DEPTH,), **kwargs):
    """Check that the model makes these native calls, and gives what its own `forward` gives."""
    with tsx.use_fusion(False):
        expected = model(*args, **kwargs)
    with native_calls() as made:
        found = model(*args, **kwargs)
    assert made == list(calls), tsx.report(model).blocks
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    return found
