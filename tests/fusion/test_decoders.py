"""Decoders through plain `generate`, with a cache that stays Transformers' own."""

import copy

import pytest
import torch
import transformers

import torchsparse_ext as tsx
from tests.fusion.models import DECODERS, DEPTH, SPARSE, inputs_for, native_calls, packed

GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


def language_model(name="llama", rules=SPARSE, **options):
    return packed(name, rules, auto=transformers.AutoModelForCausalLM, **options)


def both_ways(action):
    """Return what `action` gives with fusion and without, and the native calls that it made."""
    with torch.no_grad(), torch.random.fork_rng(), tsx.use_fusion(False):
        expected = action()
    with torch.no_grad(), native_calls() as calls:
        return action(), expected, calls


def tensors_of(cache):
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4)


def check_generate(model, inputs, calls=None, **options):
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True} | options
    found, expected, made = both_ways(lambda: model.generate(**inputs, **options))
    assert made == ([DEPTH] * 12 if calls is None else calls), tsx.report(model).blocks
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits)
    return found, expected


@pytest.mark.parametrize("lengths", [(7,), (9, 2, 5)], ids=["one prompt", "left-padded"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", DECODERS)
def test_each_architecture(name, attention, lengths):
    model = language_model(name, attn_implementation=attention)
    found, expected = check_generate(model, inputs_for(name, lengths, pad_left=True))
    assert type(found.past_key_values) is transformers.DynamicCache
    assert_close(tensors_of(found.past_key_values), tensors_of(expected.past_key_values))


@pytest.mark.parametrize("pad_left", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_long_prompts_with_padded_positions_included(name, attention, pad_left):
    model = language_model(name, attn_implementation=attention)
    inputs = inputs_for(name, (400, 3, 150), pad_left)
    found, expected, calls = both_ways(lambda: model(**inputs, use_cache=False).logits)
    assert calls == [DEPTH]
    assert_close(found, expected)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_variants_and_biases(rope):
    options = {"attention_bias": True, "mlp_bias": True, "max_position_embeddings": 10}
    model = language_model(rope_parameters=rope | {"rope_theta": 100.0}, **options)
    check_generate(model, inputs_for("llama", (6,)))


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"num_beams": 3}, {"use_cache": False}], ids=str
)
def test_ways_of_generating(name, options):
    check_generate(language_model(name), inputs_for(name, (6, 3), pad_left=True), **options)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_an_assistant_crops_the_cache(name):
    model, assistant, inputs = language_model(name), language_model(), inputs_for(name, (8,))
    found, expected, calls = both_ways(
        lambda: model.generate(**inputs, **GREEDY, assistant_model=assistant)
    )
    assert torch.equal(found, expected) and set(calls) == {DEPTH}


def test_a_streamer_gets_each_token():
    class Streamer(list):
        put = list.append

        def end(self):
            pass

    streamer = Streamer()
    tokens = language_model().generate(**inputs_for("llama", (4,)), **GREEDY, streamer=streamer)
    assert torch.cat([part.flatten() for part in streamer]).tolist() == tokens[0].tolist()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_cache_is_carried_between_calls_fused_or_not(name):
    model, ids = language_model(name), torch.randint(3, 50, (2, 260))

    def read_in_pieces():
        cache, logits = transformers.DynamicCache(config=model.config), []
        for index, piece in enumerate(ids.split([9, 1, 1, 30, 2, 1, 100, *[1] * 116], 1)):
            with (
                tsx.use_fusion(False) if index in (2, 4) else torch.inference_mode(index == 0),
                torch.no_grad(),
            ):
                logits.append(model(piece, past_key_values=cache).logits)
        return torch.cat(logits, 1), tensors_of(cache)

    found, expected, calls = both_ways(read_in_pieces)
    assert calls == [DEPTH] * 121
    assert_close(found, expected)


@torch.no_grad()
def test_a_token_does_not_copy_the_cache_or_change_what_it_showed():
    model, token = language_model(), torch.tensor([[7]])
    cache = model(torch.randint(3, 50, (1, 20))).past_key_values
    shown = cache.layers[0].keys
    before = shown.clone()
    model(token, past_key_values=cache)
    assert cache.layers[0].keys.data_ptr() == shown.data_ptr()

    shallow, deep = copy.copy(cache), copy.deepcopy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    expected = model(token + 1, past_key_values=deep).logits
    model(token + 2, past_key_values=cache)
    kept = cache.layers[0].keys.clone()
    assert torch.equal(model(token + 1, past_key_values=shallow).logits, expected)
    assert torch.equal(cache.layers[0].keys, kept)

    cache.crop(-5)
    model(token, past_key_values=cache)
    assert torch.equal(shown, before)


@pytest.mark.parametrize("name", ["keys", "values"])
def test_a_cache_may_be_given_other_data(name):
    model, ids = language_model(), torch.randint(3, 50, (2, 9))

    def continue_after_doubling():
        cache = model(ids).past_key_values
        for layer in cache.layers:
            getattr(layer, name).data = getattr(layer, name) * 2
        return model(ids[:, :1], past_key_values=cache).logits

    found, expected, _ = both_ways(continue_after_doubling)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_spare_room_of_a_cache_is_zeros(monkeypatch):
    model, empty = language_model(), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *sizes, **options: empty(*sizes, **options).fill_(1))
    keys = model(torch.randint(3, 50, (2, 9))).past_key_values.layers[0].keys
    whole = torch.tensor([]).set_(keys.untyped_storage())
    assert whole.numel() > keys.numel() == whole.count_nonzero()


def test_caches_and_masks_that_the_kernels_do_not_know():
    model, inputs = language_model(), inputs_for("llama", (6,))
    check_generate(model, inputs, [], cache_implementation="static", disable_compile=True)
    inputs["attention_mask"][0, 2] = 0
    check_generate(model, inputs, [])
    found, expected, calls = both_ways(lambda: model(inputs["input_ids"], is_causal=False).logits)
    assert not calls and torch.equal(found, expected)


def test_packed_sequences_do_not_see_each_other():
    model, ids = language_model(), torch.randint(3, 50, (1, 9))
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1]])
    found, expected, calls = both_ways(
        lambda: model(ids, position_ids=positions, use_cache=False).logits
    )
    assert calls == [DEPTH]
    assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_narrow_dtype_keeps_its_cache_narrow(dtype):
    model, ids = language_model("qwen3").to(dtype), torch.randint(3, 50, (2, 30))

    def read():
        prompt = model(ids[:, :-1])
        last = model(ids[:, -1:], past_key_values=prompt.past_key_values)
        assert last.past_key_values.layers[0].keys.dtype is model.dtype
        return torch.cat([prompt.logits, last.logits], 1).float()

    fused, own, calls = both_ways(read)
    model.float()
    exact = read()
    assert calls == [DEPTH] * 2 and (fused - exact).norm() <= 1.1 * (own - exact).norm()
