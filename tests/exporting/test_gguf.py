"""Whole files, read by the `gguf` package and by Transformers. runtimes/ runs them in llama.cpp."""

import json

import gguf
import pytest
import torch
import transformers
from tokenizers import normalizers, processors

import torchsparse_ext as tsx
from tests import hub, models

from . import decoders
from .decoders import BLOCKS, RULES, byte_level, decoder, packed, sentencepiece


def read(file):
    reader = gguf.GGUFReader(file)
    fields = {key: field.contents() for key, field in reader.fields.items()}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


def floats(tensor):
    return torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))


@pytest.fixture
def export(tmp_path):
    def run(model, rules=RULES, tokenizer=None):
        model = packed(model, tmp_path / "source", rules, tokenizer)
        return tsx.export(model, tmp_path / "model.gguf", "gguf")

    return run


@pytest.fixture
def refuses(export, tmp_path):
    def check(message, *args, **kwargs):
        with pytest.raises(ValueError, match=message):
            export(*args, **kwargs)
        assert [path.name for path in tmp_path.iterdir()] == ["source"]

    return check


@pytest.mark.parametrize("family", sorted({*decoders.FAMILIES} - {"gemma", "mistral", "mixtral"}))
def test_transformers_reads_every_weight_back_exactly(family, export, tmp_path):
    """For the families that it has, it undoes llama.cpp's names, rows and norms by itself."""
    from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

    summary = export(model := decoder(family))
    _, tensors = read(tmp_path / "model.gguf")
    assert {layer.exported_as for layer in summary.layers} <= {"Q4_0", "Q8_0", "F32"}
    quantized = [t for t in tensors.values() if t.tensor_type != gguf.GGMLQuantizationType.F32]
    in_blocks = [layer for layer in summary.layers if layer.exported_as != "F32"]
    assert sum(t.n_bytes for t in quantized) == sum(layer.nbytes for layer in in_blocks)

    plain = tsx.unpack(model)
    found = load_gguf_checkpoint(tmp_path / "model.gguf", True, plain)["tensors"]
    for key, expected in plain.named_parameters():
        is_shifted = "gemma" in family and "norm" in key  # 1 was added, and is subtracted again
        torch.testing.assert_close(found[key], expected.data, rtol=0, atol=2e-7 * is_shifted)


def test_the_file_has_the_hyperparameters_and_the_tokenizer(export, tmp_path):
    model, tokenizer = decoder("qwen2"), byte_level("qwen2")
    model.generation_config.eos_token_id = [2, 0]
    summary = export(model, tokenizer=tokenizer)
    fields, tensors = read(tmp_path / "model.gguf")
    expected = {
        "general.architecture": "qwen2",
        "general.file_type": gguf.LlamaFileType.MOSTLY_Q4_0,
        "qwen2.block_count": 2,
        "qwen2.attention.head_count_kv": 2,
        "qwen2.rope.freq_base": 500,
        "qwen2.rope.scaling.type": "yarn",
        "tokenizer.chat_template": hub.CHAT_TEMPLATE,
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.eot_token_id": 0,
        "tokenizer.ggml.add_bos_token": False,
    }
    assert {key: fields[key] for key in expected} == expected
    tokens, types = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    assert tokens[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert len(set(tokens)) == decoders.VOCAB > len(tokenizer)
    kinds = [gguf.TokenType(types[index]).name for index in (1, 50, tokens.index("<think>"), -1)]
    assert kinds == ["CONTROL", "NORMAL", "USER_DEFINED", "UNUSED"]
    assert "output.weight" not in tensors and "(NFC)" in str(summary)


@pytest.mark.parametrize("rule", decoders.BYTE_LEVEL)
def test_each_splitting_rule_gets_its_name(rule, export, tmp_path):
    export(decoder(num_hidden_layers=1), tokenizer=byte_level(rule))
    fields, _ = read(tmp_path / "model.gguf")
    assert fields["tokenizer.ggml.pre"] == rule
    assert fields["tokenizer.ggml.add_bos_token"] == (rule in ("llama-bpe", "tekken"))


def test_the_rule_is_the_saved_one_where_the_tokenizers_class_has_another(tmp_path):
    model = packed(decoder(num_hidden_layers=1), tmp_path, tokenizer=byte_level("smollm"))
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    assert "GPT2Tokenizer has another" in str(tsx.export(model, tmp_path / "model.gguf", "gguf"))
    assert read(tmp_path / "model.gguf")[0]["tokenizer.ggml.pre"] == "smollm"


@pytest.mark.parametrize("name", ["LlamaTokenizer", "GemmaTokenizer"])
def test_a_sentencepiece_vocabulary_has_bytes_and_scores(name, export, tmp_path):
    tokenizer = sentencepiece(getattr(transformers, name))
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    export(decoder(num_hidden_layers=1), tokenizer=tokenizer)
    fields, _ = read(tmp_path / "model.gguf")
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
    assert own["model"] == "llama" and own["add_space_prefix"] == (name == "LlamaTokenizer")
    assert own["token_type"].count(gguf.TokenType.BYTE) == 256 and own["add_bos_token"]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    scores = [own["scores"][own["tokens"].index("".join(pair))] for pair in merges]
    assert scores == sorted(scores, reverse=True) and scores[0] > scores[-1]
    assert (own["tokenizer.chat_template"], own["tokenizer.chat_template.tool_use"]) == ("a", "b")


def changed(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


def without_a_merge():
    bpe = json.loads(sentencepiece(transformers.LlamaTokenizer).backend_tokenizer.to_str())["model"]
    return transformers.LlamaTokenizer(bpe["vocab"], [*map(tuple, bpe["merges"][1:])])


WRAPS = processors.TemplateProcessing("<unk> $A", special_tokens=[("<unk>", 0)])
UNKNOWN = {
    "Lowercase": lambda: changed(byte_level(), normalizer=normalizers.Lowercase()),
    r"splits text by \\w\+": lambda: changed(byte_level(), pre_tokenizer=decoders.split_by(r"\w+")),
    "adds other tokens": lambda: changed(byte_level(), post_processor=WRAPS),
    "WordPiece": lambda: transformers.BertTokenizer(),
    "does not join": without_a_merge,
}


@pytest.mark.parametrize("cause", UNKNOWN)
def test_an_unknown_tokenizer_is_refused(cause, refuses):
    message = f"source: llama.cpp is not known to have this tokenizer: .*{cause}"
    refuses(message, decoder(num_hidden_layers=1), tokenizer=UNKNOWN[cause]())


def test_a_missing_damaged_or_too_large_tokenizer_is_refused(refuses, tmp_path):
    refuses("has 601 tokens, and the model only 512", model := decoder(vocab_size=512))
    (tmp_path / "source" / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match="source: its tokenizer cannot be loaded"):
        tsx.export(model, tmp_path / "model.gguf", "gguf")
    for name in ("", str(tmp_path / "moved" / "away")):
        model.name_or_path = name
        with pytest.raises(ValueError, match=r"No tokenizer was found at model\.name_or_path"):
            tsx.export(model, tmp_path / "model.gguf", "gguf")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"hidden_act": "relu"}, "config.hidden_act is 'relu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_parameters"),
        ("qwen2", {"head_dim": 32}, "config.head_dim is 32"),
        ("qwen3", {"attention_bias": True}, "o_proj.bias: llama.cpp's qwen3 has no such tensor"),
        ("qwen3_moe", {"norm_topk_prob": False}, "config.norm_topk_prob is False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "config.mlp_only_layers"),
        ("gemma", {"tie_word_embeddings": False}, "lm_head: .* always uses the embedding"),
        ("gemma2", {"query_pre_attn_scalar": 256}, "config.query_pre_attn_scalar is 256"),
        ("gemma2", {"final_logit_softcapping": None}, "config.final_logit_softcapping is None"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "sliding in some layer"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(family, settings, message, refuses):
    refuses(message, decoder(family, **settings))


def test_other_models_and_grids_are_refused_by_name(refuses):
    refuses("GPT2LMHeadModel cannot be .* llama, mistral", models.gpt2(), [tsx.Quantize("mlp", 4)])
    refuses("LlamaModel cannot be exported", decoder().model, RULES[:1])
    rules = [tsx.Quantize("up_proj", 4, group_size=16)]
    refuses(r"^model.layers.0.mlp.up_proj \(and 1 more\): .* groups of 16", decoder(), rules)


def test_a_sliding_window_that_llama_cpp_lacks_limits_the_context(export, tmp_path):
    with pytest.warns(UserWarning, match="context length is one window, 16 tokens"):
        export(decoder("mistral", sliding_window=16))
    assert read(tmp_path / "model.gguf")[0]["llama.context_length"] == 16


def test_pruned_floats_keep_their_dtype_and_the_summary_says_what_they_cost(export, tmp_path):
    rules = [
        tsx.Prune("up_proj", 0.75),
        tsx.Quantize("down_proj", 3, group_size=96, symmetric=False),
    ]
    summary = export(model := decoder("mistral").bfloat16(), rules)
    _, tensors = read(tmp_path / "model.gguf")
    mlp, up = model.model.layers[1].mlp, tensors["blk.1.ffn_up.weight"]
    assert up.tensor_type.name == "BF16" and torch.equal(floats(up), mlp.up_proj.weight.float())
    assert torch.equal(floats(tensors["blk.1.ffn_down.weight"]).bfloat16(), mlp.down_proj.weight)
    up, down = summary.layers[:2]
    assert (up.change, up.packed_nbytes, up.nbytes) == ("zeros stored", 6144 // 8 + 3072, 12288)
    assert down.change == "widened to 4 bits, split into groups of 32"
    assert (down.packed_nbytes, down.nbytes) == (6144 * 3 // 8 + 128 + 24, 6144 // 32 * 18)
    text = str(summary)
    assert "+2,000" in text and "save no space and no time" in text and "model.float()" in text


def test_inputs_that_llama_cpp_cannot_round_alike_get_a_warning(export):
    with pytest.warns(UserWarning, match=r"q_proj \(and 13 more\): .* the outputs will differ"):
        export(decoder(), [*RULES, tsx.QuantizeActivations(BLOCKS, 4)])


def test_the_language_model_is_taken_out_of_a_model_with_vision(export, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=decoder("gemma3").config, vision_config=vision | {"num_attention_heads": 1}
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    with pytest.warns(UserWarning, match="vision_tower.* the language model alone"):
        export(model, [tsx.Quantize("language_model.layers", 4, group_size=32)])
    fields, tensors = read(tmp_path / "model.gguf")
    expected = model.model.language_model.layers[1].self_attn.q_proj.weight
    assert fields["general.architecture"] == "gemma3"
    assert torch.equal(floats(tensors["blk.1.attn_q.weight"]), expected)


@pytest.mark.parametrize("size", [2e-4, 1e-6, 1e-21])
def test_the_rule_that_a_refusal_names_holds_an_untrained_token(size, refuses, export, tmp_path):
    def untrained():
        model = decoder(num_hidden_layers=1)
        model.model.embed_tokens.weight.data[600] *= size
        return model

    rule = r"Quantize\(\.\.\., bits=8, group_size=32, grid='full_range'\)"
    refuses(f"embed_tokens: .* row 600; use {rule}", untrained())
    export(model := untrained(), [tsx.Quantize("embed", 8, group_size=32, grid="full_range")])
    found = read(tmp_path / "model.gguf")[1]["token_embd.weight"]
    assert torch.equal(floats(found), model.model.embed_tokens.weight)


def test_a_gemma_that_kept_no_sliding_layer_has_no_window(export, tmp_path):
    export(decoder("gemma3"), [tsx.KeepLayers("layers$", [1]), *RULES])
    assert not [key for key in read(tmp_path / "model.gguf")[0] if "sliding_window" in key]
