"""Tiny decoders of the families that GGUF takes, and small tokenizers of their kinds."""

import functools
import json
from pydoc_data.topics import topics

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

import torchsparse_ext as tsx
from tests import hub

VOCAB, SPACE = 640, "\N{LOWER ONE EIGHTH BLOCK}"
TEXTS = [
    "In 2024, 1234567 items cost $3.50 each; it's 100%.",
    "Café naïve Ångström, señor: Привет, 你好世界",
    "Emoji 🙂🚀 and a family 👨‍👩‍👧 too",
    "runs   of    spaces  12 \t tabs\n\n\n   newlines \r\n end  ",
    "I'LL say they've CamelCase/paths.py\n",
]
TRAINING_TEXT = [topics["assignment"], *TEXTS * 20]
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}

# As in the tokenizer.json of each family.
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN2 = transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX
BYTE_LEVEL = ("gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "tekken")


def split_by(regex):
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(regex), "isolated"), bytes_])


def wrapped(core):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=hub.CHAT_TEMPLATE, **SPECIAL
    )


@functools.cache
def _byte_merges():
    """Learned with no splitting, so that a wrong rule gives other tokens."""
    core = Tokenizer(BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": [*SPECIAL.values()], "initial_alphabet": alphabet}
    trainer = trainers.BpeTrainer(
        vocab_size=600, max_token_length=4, show_progress=False, **options
    )
    core.train_from_iterator(TRAINING_TEXT, trainer)
    return core.to_str()


def byte_level(rule="gpt-2"):
    core, words = Tokenizer.from_str(_byte_merges()), pre_tokenizers.ByteLevel(False)
    regexes = {"llama-bpe": LLAMA3, "smaug-bpe": LLAMA3, "qwen2": QWEN2, "tekken": TEKKEN}
    if rule == "smollm":
        words = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])
    core.pre_tokenizer = split_by(regexes[rule]) if rule in regexes else words
    core.normalizer, core.decoder = (
        normalizers.NFC() if rule == "qwen2" else None,
        decoders.ByteLevel(),
    )
    if rule in ("llama-bpe", "tekken"):
        core.model.ignore_merges = True
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_tokens(["<think>"])
    return wrapped(core)


def sentencepiece(tokenizer_class):
    """As Transformers converts one: any two tokens that make a third are a merge."""
    core = Tokenizer(BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    options = {"vocab_size": 350, "limit_alphabet": 60, "max_token_length": 5}
    core.train_from_iterator(TRAINING_TEXT, trainers.BpeTrainer(show_progress=False, **options))
    learned = json.loads(core.to_str())["model"]["vocab"]
    pieces = [*SPECIAL.values(), *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    cuts = ((piece[:cut], piece[cut:]) for piece in learned for cut in range(1, len(piece)))
    merges = [pair for pair in cuts if pair[0] in learned and pair[1] in learned]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return tokenizer_class(vocab=vocab, merges=merges, add_bos_token=True, **SPECIAL)


def _rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **options}}


_SCALED = {"factor": 4.0, "original_max_position_embeddings": 16}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, **_rope("linear", factor=2.0)}),
    "llama3": ("llama", _rope("llama3", low_freq_factor=0.5, high_freq_factor=4.0, **_SCALED)),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, **_rope("yarn", **_SCALED)}),
    "qwen2_moe": (
        "qwen2_moe",
        {"shared_expert_intermediate_size": 64, "tie_word_embeddings": True, **_EXPERTS},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, **_EXPERTS}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0, **_GEMMA}),
    "gemma3": ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"], **_GEMMA}),
}


def decoder(family="llama", **overrides):
    """With weights large enough, and norms and biases odd enough, for any mistake to show."""
    model_type, options = FAMILIES[family]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    sizes |= {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | options | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(std=1.2 * weight.shape[-1] ** -0.5)
            else:
                weight.add_(0.2 * torch.randn_like(weight))
    return model.eval()


BLOCKS = r"layers\.\d+\."
RULES = [
    tsx.Quantize(BLOCKS, 4, group_size=32, grid="full_range"),
    tsx.Quantize("embed_tokens|lm_head", 8, group_size=None),
]


def packed(model, folder, rules=RULES, tokenizer=None):
    """Pack `model`, as if it had been loaded from `folder`, where its tokenizer is."""
    (tokenizer or byte_level()).save_pretrained(folder)
    model.name_or_path = str(folder)
    return tsx.compress(model, rules).pack()


def tokens(length=24):
    return torch.randint(VOCAB, (1, length), generator=torch.Generator().manual_seed(0))


# Every grid with its own rule in some format: bits, then the other options of `Quantize`.
GRIDS = {
    **{f"int{bits}": {"bits": bits} for bits in range(1, 9)},
    **{f"asymmetric{bits}": {"bits": bits, "symmetric": False} for bits in range(2, 9)},
    **{f"full_range{bits}": {"bits": bits, "grid": "full_range"} for bits in (2, 3, 4, 8)},
}
