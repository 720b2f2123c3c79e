"""The native executor on every instruction set: sizes, layouts, quantized inputs and threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
import transformers

import torchsparse_ext as tsx
from tests.fusion.models import (
    BLOCKS,
    DEPTH,
    check,
    inputs_for,
    native_calls,
    packed,
    torch_encoder,
)
from tests.ops.conftest import NATIVE_BUILDS
from torchsparse_ext.backends.native import extension

PRUNE = tsx.Prune(BLOCKS, 0.9)
WEIGHTS = {
    "sparse floats": [PRUNE],
    "sparse 4 bits": [PRUNE, tsx.Quantize(BLOCKS, 4, group_size=256)],
    "sparse 8 bits": [PRUNE, tsx.Quantize(BLOCKS, 8, group_size=None, symmetric=False)],
    "sparse in short groups": [PRUNE, tsx.Quantize(BLOCKS, 4, group_size=16)],
    "dense 4 bits": [tsx.Quantize(BLOCKS, 4, group_size=32, symmetric=False)],
    "dense 8 bits": [tsx.Quantize(BLOCKS, 8, group_size=None)],
    "plain floats": [tsx.Prune(BLOCKS, 0.2)],
    "a mixture": [
        tsx.Prune("linear1", 0.9),
        tsx.Quantize("linear1", 4),
        tsx.Quantize("out_proj", 7, group_size=None),
    ],
}


@pytest.fixture(autouse=True, params=NATIVE_BUILDS)
def build(request, monkeypatch):
    monkeypatch.setattr(extension, "chosen_isa", lambda: request.param.removeprefix("native-"))


def padding_for(*lengths):
    return torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]


@pytest.mark.parametrize(("heads", "size"), [(3, 1), (5, 3), (2, 13), (3, 33), (1, 80)])
def test_heads_of_odd_sizes_on_ragged_lengths(heads, size):
    model = torch_encoder(heads * size, heads, 37, depth=1, norm_first=size == 1)
    for lengths in ((1,), (3,), (7, 5), (17, 33, 1), (70, 69, 50)):
        x, padding = torch.randn(len(lengths), max(lengths), heads * size), padding_for(*lengths)
        causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        check(model, x, None, padding.flip(1), calls=[1])
        check(model, x, causal, padding, calls=[1])


@pytest.mark.parametrize("weights", WEIGHTS)
def test_float_inputs_stay_floats(weights):
    model = torch_encoder(64, 2, 300, depth=2, rules=WEIGHTS[weights])
    for batch, length in ((1, 1), (1, 2), (1, 4), (1, 11), (3, 50)):
        check(model, torch.randn(batch, length, 64), calls=[2])


@pytest.mark.parametrize("options", [{"symmetric": False}, {"bits": 4}, {"static": True}], ids=str)
@pytest.mark.parametrize("weights", WEIGHTS)
@torch.no_grad()
def test_inputs_are_quantized_where_a_rule_says(weights, options):
    """A last bit can move a code, and with it a token. So each place must be right only once."""
    targets = "linear1|out_proj" if weights == "a mixture" else BLOCKS
    layer = torch.nn.TransformerEncoderLayer(64, 2, 300, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()
    compressor = tsx.compress(
        model, [*WEIGHTS[weights], tsx.QuantizeActivations(targets, **options)]
    )
    if options.get("static"):
        compressor.calibrate([torch.randn(4, 20, 64)])
    compressor.pack()
    for shape in ((1, 1), (1, 3), (1, 9), (2, 35)):
        errors = []
        for x in torch.randn(4, *shape, 64):
            with native_calls() as calls:
                fused = model(x)
            with tsx.use_fusion(False):
                errors.append((fused - model(x)).abs().amax(2))
            assert calls == [1]
        assert torch.stack(errors).amin(0).max() < 2e-5, shape


@pytest.mark.parametrize("symmetric_inputs", [False, True])
@pytest.mark.parametrize("grid", [{}, {"symmetric": False}, {"bits": 6}], ids=str)
@torch.no_grad()
def test_a_sequence_has_the_same_result_in_any_batch(set_threads, grid, symmetric_inputs):
    """With AVX-512 and VNNI, 20 tokens leave so many lanes empty that they take tiles. The other
    batches nearly fill their vectors, and take strips of one, two and three."""
    rules = [
        tsx.Quantize(BLOCKS, **{"bits": 8, "group_size": None} | grid),
        tsx.QuantizeActivations(BLOCKS, symmetric=symmetric_inputs),
    ]
    model, x = torch_encoder(42, 2, 101, depth=1, rules=rules), torch.randn(28, 5, 42)
    set_threads(1)
    expected = torch.cat([model(part) for part in x.split(4)])
    for sequences in (3, 6, 9, 22, 28):
        with native_calls() as calls:
            assert torch.equal(model(x[:sequences]), expected[:sequences]) and calls == [1]


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("weights", ["sparse 4 bits", "dense 4 bits", "dense 8 bits"])
@torch.no_grad()
def test_a_decoder_reads_a_prompt_and_then_a_few_tokens(name, weights):
    model = packed(name, WEIGHTS[weights], attn_implementation="eager")
    ids, mask = inputs_for(name, (75, 40), pad_left=True).values()

    def read():
        cache, ends = transformers.DynamicCache(config=model.config), (0, 70, 71, 72, 75)
        return [
            model(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache)[0]
            for a, b in pairwise(ends)
        ]

    with native_calls() as calls:
        fused = read()
    with tsx.use_fusion(False):
        torch.testing.assert_close(fused, read(), rtol=2e-4, atol=2e-4)
    assert calls == [DEPTH] * 4


@pytest.mark.parametrize(
    "weights", ["sparse 4 bits", "dense 4 bits", "dense 8 bits", "plain floats"]
)
@torch.no_grad()
def test_a_decoder_quantizes_its_inputs_on_any_number_of_threads(set_threads, weights):
    rules = [*WEIGHTS[weights], tsx.QuantizeActivations(BLOCKS, symmetric=False)]
    model = packed("llama", rules, num_hidden_layers=1, intermediate_size=700, hidden_size=128)
    for length in (1, 3, 70):
        errors = []
        for ids in torch.randint(50, (4, 1, length)):
            set_threads(1)
            fused = model(ids)[0]
            set_threads(3)
            with native_calls() as calls:
                assert torch.equal(model(ids)[0], fused) and calls == [1]
            with tsx.use_fusion(False):
                errors.append((fused - model(ids)[0]).abs().amax(2))
        assert torch.stack(errors).amin(0).max() < 5e-5, length


@pytest.mark.parametrize("weights", ["sparse 4 bits", "dense 8 bits", "a mixture"])
@pytest.mark.parametrize("shape", [(1, 13), (1, 70), (7, 100)], ids=str)
def test_threads_change_nothing(set_threads, weights, shape):
    rules = [*WEIGHTS[weights], tsx.QuantizeActivations("linear1", symmetric=False)]
    model, x = torch_encoder(96, 3, 520, depth=1, rules=rules), torch.randn(*shape, 96)
    run = torch.no_grad()(lambda _: model(x))
    set_threads(1)
    expected = run(None)
    for threads in (2, 5):
        set_threads(threads)
        with ThreadPoolExecutor(3) as pool:
            assert all(torch.equal(y, expected) for y in pool.map(run, range(3)))


@pytest.mark.parametrize("weights", ["sparse 4 bits", "dense 8 bits"])
@torch.no_grad()
def test_a_nan_reaches_its_own_sequence_and_no_other(weights):
    rules = [*WEIGHTS[weights], tsx.QuantizeActivations(BLOCKS, symmetric=False)]
    model, x = torch_encoder(64, 2, 300, depth=1, rules=rules), torch.randn(3, 11, 64)
    expected = model(x)
    x[1, 4, 5] = torch.nan
    y = model(x)
    assert y[1].isnan().all() and torch.equal(y[::2], expected[::2])
